import pytest
from from_outside import main
from lm_tools import sentences

from tnn import lm


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    """Each test runs in its own folder, which holds train.txt and valid.txt."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.txt").write_text(sentences(40), encoding="utf-8")
    (tmp_path / "valid.txt").write_text(sentences(6, seed=1), encoding="utf-8")


@pytest.fixture(autouse=True)
def plots(request, monkeypatch):
    """Drawing takes longer than these runs do, so only tests that ask for this fixture by name draw."""
    if "plots" not in request.function.__code__.co_varnames:
        monkeypatch.setattr("tnn._training.metrics.plot_curves", lambda records, path: None)


@pytest.fixture
def words():
    return lm.Vocabulary.from_file("train.txt", "word")


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and give its status, standard output and standard error."""

    def call(*argv):
        try:
            status = main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
