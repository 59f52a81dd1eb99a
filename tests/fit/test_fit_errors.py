"""An error in the user's code costs no step that has been taken."""

import pytest
from fit_tools import CONFIGS, SMALL, MadeUp, fit, last

import tnn


class FailsOnce(MadeUp):
    def __init__(self, *arguments, at_reading):
        super().__init__(*arguments)
        self.left = at_reading

    def __getitem__(self, number):
        self.left -= 1
        return super().__getitem__(number) if self.left else {}["gone"]


def saved_steps():
    return tnn.load("run/last.safetensors", backend="numpy").train_steps


@pytest.mark.parametrize("options", [{"epochs": 2}, {"max_steps": 2}], ids=["after an epoch", "at the end"])
@pytest.mark.parametrize(
    ("metric", "error"),
    [
        (lambda net: 1 / 0, ZeroDivisionError),
        (lambda net: float("nan"), tnn.TNNError),
        (lambda net: exit(), SystemExit),
    ],
)
def test_a_metric_that_fails(metric, error, options):
    with pytest.raises(error) as caught:
        fit("tagger", metric=metric, **options)
    assert "go on with resume=True" in caught.value.__notes__[-1]
    first = fit("tagger", "first", **options | ({"epochs": 1} if "epochs" in options else {}))
    assert saved_steps() == first.train_steps > 0
    fit("tagger", metric=lambda net: 0, resume=True, **options)
    fit("tagger", "whole", metric=lambda net: 0, **options)
    assert last() == last("whole")


@pytest.mark.parametrize("kind", ["tagger", "speech"])
@pytest.mark.parametrize(("name", "count", "seed", "reading"), [("train", 23, 0, 40), ("valid", 5, 1, 7)])
def test_data_that_fails(kind, name, count, seed, reading):
    data = {
        "train": MadeUp(kind, 23),
        "valid": MadeUp(kind, 5, 1),
        name: FailsOnce(kind, count, seed, at_reading=reading),
    }
    with pytest.raises(KeyError, match="gone"):
        tnn.fit(CONFIGS[kind], out="run", epochs=2, **data, **SMALL)
    assert saved_steps() > 0
    fit(kind, resume=True)
    fit(kind, "whole", epochs=2)
    assert last() == last("whole")
