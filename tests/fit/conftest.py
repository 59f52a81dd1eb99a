import pytest


@pytest.fixture(autouse=True)
def folder(request, tmp_path, monkeypatch):
    """Each test runs in its own folder. Drawing takes longer than these runs do, so only a test marked so draws."""
    monkeypatch.chdir(tmp_path)
    if "curves" not in request.function.__name__:
        monkeypatch.setattr("tnn._training.metrics.plot_curves", lambda records, path: None)
