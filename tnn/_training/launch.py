"""A run from end to end: join the ranks, claim the folder, prepare, train, and pass a signal on."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from tnn._errors import TNNError
from tnn._mpi import join_job
from tnn._training.run_folder import RunFolder
from tnn._training.settings import Settings
from tnn._training.signals import deferred_signals, exception_for
from tnn._training.start import Arguments, Start
from tnn._training.task import Task
from tnn._training.trainer import Trainer

_Task = TypeVar("_Task", bound=Task)
_Settings = TypeVar("_Settings", bound=Settings)


def launch(arguments: Arguments, kind: type[_Settings], prepare: Callable[[Start[_Settings]], _Task]) -> _Task:
    """Train the task that `prepare` makes, which must not communicate with other ranks."""
    with join_job() as job, ExitStack() as claim:
        with job.failing_together():
            folder = RunFolder(arguments.out, kind.spell)
            if job.rank == 0:  # for all ranks, since it alone writes
                claim.enter_context(folder.claimed(resume=arguments.resume, overwrite=arguments.overwrite))
        with job.failing_together():
            start = Start(arguments, kind, folder, job)
            task = prepare(start)
        task.agree(job)
        runs = job.gather((task.run, task.net.config))
        with job.failing_together():
            if any(run != runs[0] for run in runs):
                raise TNNError("The ranks read different data, configs or settings. Give them all the same files.")
        with deferred_signals() as stop:
            trainer = Trainer(task, start.checkpoint, folder, job, stop, arguments.progress)
            del start  # It holds a second copy of every weight.
            signal = trainer.run() or stop.signal
    if signal:
        raise exception_for(signal)
    return task
