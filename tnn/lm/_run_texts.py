"""A run's training and validation texts, and how a resumed run knows them again."""

import hashlib
import os
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from tnn._errors import TNNError, printable
from tnn.lm._corpus import STANDARD_INPUT, Corpus
from tnn.lm._unpacking import is_hidden


def check_apart(corpora: dict[str, Corpus], out: Path, *, warn: bool) -> None:
    """A folder takes in all that is beneath it, which may be more than was meant."""
    for name, corpus in corpora.items():
        if folder := _folder_that_holds(out, corpus):
            raise TNNError(
                f"{printable(out)} is inside the --{name} folder {printable(folder)}, so the run's own files would "
                "be read as text. Choose another --out, or name the text files."
            )
    train, valid_files = corpora["train"], corpora["valid"].files if "valid" in corpora else []
    if STANDARD_INPUT in train.files and STANDARD_INPUT in valid_files:
        raise TNNError("Standard input can be read only once. Give a file as --train or as --valid.")
    for file in valid_files if warn else ():
        if isinstance(file, Path) and (folder := _folder_that_holds(file, train)):
            warnings.warn(
                f"The validation text {printable(file)} is inside the --train folder {printable(folder)}, so the "
                "model trains on it too. Move it out, or name the training files.",
                stacklevel=1,
            )
            break


def digest(text: np.ndarray | None) -> str | None:
    """Of the tokens and not of the files, so that the same text, packed or encoded another way, is no change."""
    if text is None:
        return None
    return hashlib.sha256(text.astype(text.dtype.newbyteorder("<"), copy=False).data).hexdigest()


def _folder_that_holds(path: Path, corpus: Corpus) -> Path | None:
    real = Path(os.path.realpath(path))
    for folder in corpus.folders:
        with suppress(ValueError):
            if not any(map(is_hidden, real.relative_to(folder.resolve()).parts)):
                return folder
    return None
