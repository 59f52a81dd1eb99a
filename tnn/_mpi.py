"""Data-parallel training: the ranks of an MPI job share the rows of every batch."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import format_exception
from typing import Any, TypeVar

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._errors import TNNError, printable, require
from tnn._runtimes import host

_Result = TypeVar("_Result")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # set by MPICH's, Intel's and Open MPI's launchers
_JOB_VARIABLES = ("PMIX_RANK", "PMI_PORT")  # set by launchers that do not say the size
_SLURM_TASKS = "SLURM_STEP_NUM_TASKS"
_BRIEF_WAIT = 0.01  # seconds


class FailedElsewhere(TNNError):
    """A refusal that rank 0 reports for the whole job."""


class Ranks:
    """The processes of one job, as `tnn.data_parallel` gives them. Without mpiexec there is one."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = mpi and mpi.COMM_WORLD
        self.rank: int = self._world.rank if mpi else 0
        """This process's number, from 0."""
        self.size: int = self._world.size if mpi else 1
        """The number of processes."""
        self._rank_on_host = self._share_cores() if mpi else 0

    def rows(self, batch_size: int) -> slice:
        """This rank's rows of the global batch. The first ranks take one more where they do not divide evenly."""
        if batch_size < self.size:
            raise TNNError(
                f"A batch of {batch_size} rows cannot be shared among {self.size} ranks. "
                f"Use a batch size of at least {self.size}, or fewer ranks."
            )
        each, spare = divmod(batch_size, self.size)
        start = self.rank * each + min(self.rank, spare)
        return slice(start, start + each + (self.rank < spare))

    def device(self) -> int | None:
        """The `device=` that gives the ranks of one host different GPUs, or None where the default serves."""
        if self.size == 1 or os.environ.get("TNN_DEVICE"):
            return None
        from tnn._runtimes.opencl.devices import survey

        gpus = {
            number: found.driver for number, found in enumerate(survey()) if found.kind == "GPU" and not found.fault
        }
        # Only the best GPU's driver: another may list the same card again, or a slow built-in one.
        alike = [number for number, driver in gpus.items() if driver == gpus[min(gpus)]]
        return alike[self._rank_on_host % len(alike)] if alike else None

    def sum(self, values: Any) -> np.ndarray:
        """A number or an array, summed over the ranks in float64. Every rank must call this."""
        return self._sum_in_place(np.array(values, np.float64, order="C"))

    def sum_gradients(self, net: BaseNetwork) -> None:
        """Replace `net.grads` with their sum over the ranks, and average BatchNorm's running statistics.

        Every rank must call this, between `backpropagate` and the optimiser's `step`.
        """
        if self.size == 1:
            return
        model_of(net).weights.sum_gradients(self._sum_in_place)
        if net.statistics:
            rows = self.sum(net.batch_size)
            for name in sorted(net.statistics):
                net.statistics[name] = self.sum(net.statistics[name].astype(np.float64) * net.batch_size) / rows

    def _sum_in_place(self, array: np.ndarray) -> np.ndarray:
        if self.size > 1:
            self._world.Allreduce(self._mpi.IN_PLACE, array.reshape(-1))
        return array

    def _share_cores(self) -> int:
        """Limit kernels to this rank's share of the cores it may run on, and return its number on its host."""
        neighbours = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        mine = host.own_cores()
        rivals = [rank for rank, cores in enumerate(neighbours.allgather(mine)) if cores & mine]
        rank_on_host = neighbours.rank
        neighbours.Free()
        host.share_of_cores = max(len(range(rivals.index(rank_on_host), host.usable_cores(), len(rivals))), 1)
        return rank_on_host


class Job(Ranks):
    """The ranks, with the ways of acting together that TNN's own training loop needs."""

    agreed_failure: BaseException | None = None

    def gather(self, value: _Result) -> list[_Result]:
        """Every rank's value, on every rank."""
        return self._world.allgather(value) if self.size > 1 else [value]

    @contextmanager
    def failing_together(self, *also: type[BaseException]) -> Iterator[None]:
        """A refusal in this block, on any rank, is raised on all and reported once. The block must not communicate."""
        if self.size == 1:
            yield
            return
        failure: BaseException | None = None
        kinds: tuple[type[BaseException], ...] = TNNError, OSError, *also
        try:
            yield
        except kinds as error:
            failure = error
        # MPI's own waits spin, which would take cores from a rank that is still at work.
        arrival, patience = self._world.Ibarrier(), time.monotonic() + _BRIEF_WAIT
        while not arrival.Test():
            time.sleep(0.002 * (time.monotonic() > patience))
        said = failure and (
            str(failure) if isinstance(failure, TNNError | OSError) else "".join(format_exception(failure))
        )
        for rank, message in enumerate(self.gather(said)):
            if message is not None:
                if self.rank > 0:
                    failure = FailedElsewhere(message)
                elif failure is None:
                    failure = TNNError(f"Rank {rank} failed: {message}")
                self.agreed_failure = failure
                raise failure

    def on_first(self, work: Callable[[], _Result]) -> _Result:
        """Do `work` on rank 0 alone, and give every rank its result or its refusal."""
        with self.failing_together():
            results = [work()] if self.rank == 0 else []
        return (self._world.bcast(results) if self.size > 1 else results)[0]


@contextmanager
def data_parallel() -> Iterator[Ranks]:
    """Join the MPI job that this process belongs to. Enter this before making the first `Network`.

    An exception that leaves the block on one rank ends the whole job when that process exits.

        with tnn.data_parallel() as ranks:
            rows = ranks.rows(20)
            net = tnn.Network(config, rows.stop - rows.start, 35, device=ranks.device())
            net.first_row = rows.start
            ...
            ranks.sum_gradients(net)
    """
    with join_job() as job:
        yield job


@contextmanager
def join_job() -> Iterator[Job]:
    job = Job(_start_mpi())
    try:
        yield job
    except BaseException as error:
        if job.size > 1 and error is not job.agreed_failure:
            # Otherwise this rank would wait in MPI_Finalize while the others wait for its gradients.
            status = 2 if isinstance(error, TNNError | OSError | MemoryError) else error
            require("mpi4py.run", "mpi", "Training on MPI").set_abort_status(status)
        raise


def _start_mpi() -> Any:
    """mpi4py's MPI module if this process is one of several, or else None."""
    launched = next((os.environ[name] for name in _SIZE_VARIABLES if name in os.environ), None)
    is_in_a_job = any(name in os.environ for name in _JOB_VARIABLES)
    # An MPI launcher within Slurm starts its own helpers with srun, so their number says nothing of the ranks.
    tasks = os.environ.get(_SLURM_TASKS, "1") if launched is None and not is_in_a_job else "1"
    if launched in (None, "1") and not is_in_a_job and "mpi4py.MPI" not in sys.modules:
        return _alone(tasks)
    require("mpi4py", "mpi", "Training on MPI")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise TNNError(f"mpi4py finds no MPI library ({printable(error)}). Install one: pip install mpich") from error
    if launched not in (None, str(MPI.COMM_WORLD.size)):
        raise TNNError(
            f"The launcher started {printable(launched)} ranks, but MPI sees {MPI.COMM_WORLD.size}. "
            "Use the mpiexec that belongs to the MPI library that mpi4py loads."
        )
    if MPI.COMM_WORLD.size == 1 and any(os.environ.get(name, "0") != "0" for name in ("PMIX_RANK", "PMI_ID")):
        raise TNNError(
            "The launcher started several ranks, but MPI sees only this one. "
            "Use the mpiexec that belongs to the MPI library that mpi4py loads."
        )
    return MPI if MPI.COMM_WORLD.size > 1 else _alone(tasks)


def _alone(tasks: str) -> None:
    if tasks != "1":
        raise TNNError(
            f"srun started {printable(tasks)} tasks with no MPI between them, so each would train alone. "
            f"Use srun --mpi=pmi2 or --mpi=pmix, or mpiexec. For separate runs, unset {_SLURM_TASKS}."
        )
