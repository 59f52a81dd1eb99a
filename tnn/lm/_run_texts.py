"""A run's training and validation texts, and how a resumed run knows them again."""

import hashlib
import os
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from tnn._errors import TNNError, printable
from tnn._training.position import Run
from tnn.lm._corpus import STANDARD_INPUT, Corpus, Paths
from tnn.lm._unpacking import is_hidden
from tnn.lm._vocabulary import Vocabulary

Texts = tuple[np.ndarray, np.ndarray | None]


class RunTexts:
    def __init__(self, train: Paths, valid: Paths | None) -> None:
        self.train = Corpus(train)
        self.valid = None if valid is None else Corpus(valid)
        self._corpora = {"train": self.train} | ({} if self.valid is None else {"valid": self.valid})

    def check_apart(self, out: Path, *, warn: bool) -> None:
        """A folder takes in all that is beneath it, which may be more than was meant."""
        for name, corpus in self._corpora.items():
            if folder := _folder_that_holds(out, corpus):
                raise TNNError(
                    f"{printable(out)} is inside the --{name} folder {printable(folder)}, so the run's own files would "
                    "be read as text. Choose another --out, or name the text files."
                )
        if self.valid is None:
            return
        if STANDARD_INPUT in self.train.files and STANDARD_INPUT in self.valid.files:
            raise TNNError("Standard input can be read only once. Give a file as --train or as --valid.")
        for file in self.valid.files if warn else ():
            if isinstance(file, Path) and (folder := _folder_that_holds(file, self.train)):
                warnings.warn(
                    f"The validation text {printable(file)} is inside the --train folder {printable(folder)}, so the "
                    "model trains on it too. Move it out, or name the training files.",
                    stacklevel=1,
                )
                break

    def origins(self) -> tuple[str, str]:
        return self.train.origin(), "" if self.valid is None else self.valid.origin()

    def read_valid(self, vocabulary: Vocabulary, encoding: str | None) -> np.ndarray | None:
        return None if self.valid is None else vocabulary._read(self.valid, encoding)

    def read_again(self, run: Run, vocabulary: Vocabulary, encoding: str | None, checkpoint: Path) -> Texts:
        """The tokens that `run` was started on, or a refusal. `run` keeps the encoding that gave them."""
        if (self.valid is None) != (run.digests.get("valid") is None):
            started = "with" if self.valid is None else "without"
            raise TNNError(f"This run was started {started} --valid, and must be resumed {started} it.")
        if encoding is not None or run.encoding is None:
            return self._read_unchanged(run, vocabulary, encoding, checkpoint)
        try:
            return self._read_unchanged(run, vocabulary, run.encoding, checkpoint)
        except TNNError:
            # The files may have been converted to UTF-8 since. The digests tell for certain.
            if all(corpus.can_be_read_again() for corpus in self._corpora.values()):
                with suppress(TNNError):
                    return self._read_unchanged(run, vocabulary, None, checkpoint)
            raise

    def _read_unchanged(self, run: Run, vocabulary: Vocabulary, encoding: str | None, checkpoint: Path) -> Texts:
        texts = vocabulary._read(self.train, encoding), self.read_valid(vocabulary, encoding)
        for name, digest in digests(*texts).items():
            if digest == run.digests.get(name):
                continue
            corpus = self._corpora[name]
            if encoding != run.encoding:
                started = "no --encoding" if run.encoding is None else f"--encoding {printable(run.encoding)}"
                hint = f" The checkpoint records {started}, so try without --encoding {printable(encoding)}."
            else:  # Release 1.0 did not record the encoding.
                may_be_unrecorded = encoding is None and vocabulary.unit != "byte"
                hint = " If it was started with --encoding, give that again." if may_be_unrecorded else ""
            order = f" It was read from {corpus.origin()}, and their order counts." if corpus.origin() else ""
            raise TNNError(
                f"The data has changed: {corpus} is not the --{name} text that this run was started on.{order}{hint} "
                f"Resume with that text, or start a new run on this one with {printable(checkpoint)} as its CONFIG."
            )
        run.encoding = encoding
        return texts


def digests(text: np.ndarray, valid_text: np.ndarray | None) -> dict[str, str | None]:
    """Of the tokens and not of the files, so that the same text, packed or encoded another way, is no change."""
    return {"train": _digest(text), "valid": None if valid_text is None else _digest(valid_text)}


def _digest(text: np.ndarray) -> str:
    return hashlib.sha256(text.astype(text.dtype.newbyteorder("<"), copy=False).data).hexdigest()


def _folder_that_holds(path: Path, corpus: Corpus) -> Path | None:
    real = Path(os.path.realpath(path))
    for folder in corpus.folders:
        with suppress(ValueError):
            if not any(map(is_hidden, real.relative_to(folder.resolve()).parts)):
                return folder
    return None
