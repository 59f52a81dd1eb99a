"""The picture of a run's losses and learning rate."""

import io
from pathlib import Path

from tnn._model_file.atomic import write_atomically
from tnn.lm._run_folder import Record, series


def plot_curves(records: list[Record], path: Path) -> None:
    """Needs matplotlib."""
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and looks for a display

    figure = Figure(figsize=(7, 5), layout="constrained")
    losses, rates = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    losses.plot(*series(records, "train_loss"), ".-", markersize=3, linewidth=1, label="training")
    if series(records, "valid_loss")[0]:
        losses.plot(*series(records, "valid_loss"), "o-", label="validation")
    losses.set_ylabel("loss (nats per token)")
    losses.legend()
    rates.plot(*series(records, "lr"), ".-", markersize=3, drawstyle="steps-pre", color="grey")
    rates.set(xlabel="step", ylabel="learning rate", ylim=(0, 1.1 * max(series(records, "lr")[1], default=0) or 1))
    for axes in (losses, rates):
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_atomically(path, picture.getvalue())
