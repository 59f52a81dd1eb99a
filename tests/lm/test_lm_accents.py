"""Composed and decomposed accents are the same text."""

import unicodedata
from pathlib import Path

import pytest
from lm_tools import SMALL, untrained

from tnn import TNNError, lm
from tnn.lm import _text

TEXT = "le café est très bon\nviệt nam ơ\u0323\u0302 한국어\n" * 12
NFC, NFD = FORMS = [unicodedata.normalize(form, TEXT) for form in ("NFC", "NFD")]


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize("block", [3, 40, 1 << 20])
def test_either_form_trains_and_scores_alike(unit, block, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK_BYTES", block)
    for name, text in zip(("nfc", "nfd"), FORMS, strict=True):
        Path(name).write_text(text, encoding="utf-8")
        lm.train("lstm_lm", name, f"run-{name}", unit=unit, max_steps=1, **SMALL)
    assert Path("run-nfc/last.safetensors").read_bytes() == Path("run-nfd/last.safetensors").read_bytes()
    model = lm.load("run-nfd/last.safetensors", backend="numpy")
    assert model.evaluate("nfc") == model.evaluate("nfd") and not model.evaluate("nfd").unknown
    assert model.score(NFC.splitlines()) == model.score(NFD.splitlines())
    assert model.sample(NFC[:7], 9, seed=0) == model.sample(NFD[:8], 9, seed=0)


@pytest.mark.parametrize("text", [*FORMS, unicodedata.normalize("NFD", "한국어")], ids=["NFC", "NFD", "jamo"])
@pytest.mark.parametrize("unit", ["char", "word"])
def test_a_list_of_tokens_reads_either_form_as_its_own(text, unit):
    tokens = dict.fromkeys(["<unk>", *(["\n", *text] if unit == "char" else ["<eos>", *text.split()])])
    untrained(lm.Vocabulary(tokens, unit)).save("model")
    vocabulary = lm.load("model", backend="numpy").vocabulary
    for form in "NFC", "NFD":
        assert vocabulary.decode(vocabulary.encode(unicodedata.normalize(form, text))) == text


def test_bytes_and_tokens_in_both_forms_are_left_as_they_are():
    assert lm.Vocabulary(["<unk>", "<eos>", "\xe9", "e\u0301"], "word").encode("e\u0301 \xe9").tolist() == [3, 2]
    assert lm.Vocabulary(["<unk>", "<eos>", "\xe9"], "word", form=None).encode("e\u0301").tolist() == [0]
    assert bytes(lm.Vocabulary(map(chr, range(256)), "byte").encode(NFD).tolist()) == NFD.encode()
    with pytest.raises(TNNError, match='"NFC", "NFD" or None'):
        lm.Vocabulary(["<unk>", "<eos>"], "word", form="NFKC")
