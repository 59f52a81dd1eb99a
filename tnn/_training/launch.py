"""A run from end to end: join the ranks, claim the folder, prepare, train, and pass a signal on."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from tnn._errors import TNNError
from tnn._model_file.atomic import PathLike
from tnn._mpi import Job, join_job
from tnn._training.run_folder import RunFolder
from tnn._training.signals import deferred_signals, exception_for
from tnn._training.task import Task
from tnn._training.trainer import Trainer
from tnn._training.wording import Spelling

_Task = TypeVar("_Task", bound=Task)


def launch(
    prepare: Callable[[RunFolder, Job], _Task],
    out: PathLike,
    spell: Spelling,
    *,
    resume: bool,
    overwrite: bool,
    progress: bool,
) -> _Task:
    """Train the task that `prepare` makes. Every rank calls that, and they must fail together."""
    with join_job() as job, ExitStack() as claim:
        with job.failing_together():
            folder = RunFolder(out, spell)
            if job.rank == 0:  # for all ranks, since it alone writes
                claim.enter_context(folder.claimed(resume=resume, overwrite=overwrite))
        task = prepare(folder, job)
        runs = job.gather((task.run, task.net.config))
        with job.failing_together():
            if any(run != runs[0] for run in runs):
                raise TNNError("The ranks read different data, configs or settings. Give them all the same files.")
        with deferred_signals() as stop:
            trainer = Trainer(task, folder, job, stop, progress)
            task.checkpoint = None  # It holds a second copy of every weight.
            signal = trainer.run() or stop.signal
    if signal:
        raise exception_for(signal)
    return task
