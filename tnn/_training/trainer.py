"""The training loop. Every rank runs it in step, and every decision rests on figures that all of them share."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn

import numpy as np

from tnn._errors import TNNError, printable
from tnn._model_file import ModelFile
from tnn._mpi import Job
from tnn._optimizers import SGD, Adam, AdamW, Optimizer
from tnn._training.checkpoints import Checkpoints, get_weights, set_weights
from tnn._training.metrics import Metrics
from tnn._training.progress import Progress
from tnn._training.run_folder import RunFolder
from tnn._training.signals import StopSignal
from tnn._training.task import Figures, Task


class _Stopped(Exception):
    """A signal came during validation."""


class Trainer:
    def __init__(
        self, task: Task, checkpoint: ModelFile | None, folder: RunFolder, job: Job, stop: StopSignal, visible: bool
    ) -> None:
        self._task, self._net = task, task.net
        self._settings, self._position = task.run.settings, task.run.position
        self._job, self._stop = job, stop
        self._signal = 0  # the one that all ranks have heard of
        with job.failing_together():
            self._net.first_row = job.rows(self._settings.batch_size).start
            self._epoch_end = task.lay_out(self._position.epoch)
            self._optimizer = self._make_optimizer()
        self._checkpoints = Checkpoints(folder, self._net, self._optimizer, task.run, job)
        if checkpoint is None:
            self._checkpoints.start()
        else:
            self._checkpoints.resume(checkpoint)
        self._metrics = Metrics(folder, task, job)
        visible = visible and job.rank == 0
        self._progress = Progress(self._position.step, self._total_steps(), task.frames_are, visible=visible)

    def run(self) -> int:
        """Train to the end, or until a signal comes. Return that signal's number, or 0."""
        position, settings, folder = self._position, self._settings, self._checkpoints.folder
        spell = settings.spell
        with self._progress:
            self._introduce()
            if position.is_final(settings) and position.validated_step == position.step:
                self._progress.say(
                    f"This run is finished. To train further, raise {spell('epochs')} or {spell('max_steps')}."
                )
                return 0
            while not self._signal:
                if position.validation_due:
                    self._validate()
                elif not position.is_final(settings):
                    self._take_step()
                elif position.validated_step != position.step:
                    self._validate()
                else:
                    break
            if self._signal:
                self._save()
                self._progress.say(
                    f"Stopped at step {position.step} and saved {folder.last}. Go on with {spell('resume', True)}."
                )
            self._metrics.plot()
        return self._signal

    def _take_step(self) -> None:
        net, position, settings, started = self._net, self._position, self._settings, time.perf_counter()
        self._optimizer.lr = position.learning_rate(settings, self._total_steps())
        with np.errstate(all="ignore"):  # What is not finite is reported below, once.
            with self._saving_on_error() if self._task.runs_users_code else nullcontext():
                chunk = self._task.read(position.offset)
            done, grad_norm = self._task.propagate(chunk), 0.0
            if done.weight:
                done.net.backpropagate(dict.fromkeys(self._task.objective, done.weight))
                self._job.sum_gradients(net)
                self._optimizer.step()
                grad_norm = self._optimizer.grad_norm
            sums = [np.sum(done.outputs.get(name, 0), dtype=np.float64) for name in ("loss", "penalty")]
        news = [done.frames, done.counted, self._stop.signal > 0, self._checkpoints.is_due()]
        loss, penalty, any_norm, frames, counted, stop, save = self._job.sum([*sums, grad_norm, *news]).tolist()
        position.step += 1
        for name, value in (("loss", loss), ("penalty", penalty), ("gradient's norm", any_norm)):
            if not math.isfinite(value):
                self._diverged(f"the {name} is {value}")
        seconds = time.perf_counter() - started
        self._metrics.count_step(int(frames), int(counted), loss, penalty, float(grad_norm), seconds)
        self._progress.advance(position.step, int(frames), int(counted), loss, seconds)
        self._move_on()
        if stop:
            self._signal = max(self._job.gather(self._stop.signal))
        if not (position.validation_due or position.is_final(settings)):  # Otherwise both follow the validation.
            if position.step % settings.log_every == 0:
                self._metrics.write(self._epochs_done(), self._optimizer.lr)
            if save and not stop:
                self._save()

    def _move_on(self) -> None:
        position, every = self._position, self._settings.valid_every
        position.offset += self._task.stride
        if position.offset >= self._epoch_end:
            if not self._optimizer.steps:
                self._fail('The output "loss" counted nowhere in a whole epoch. Check that the labels are not all -1.')
            position.epoch, position.offset = position.epoch + 1, 0
            self._epoch_end = self._task.lay_out(position.epoch)
        position.validation_due = int(position.step % every == 0 if every else position.offset == 0)

    def _validate(self) -> None:
        position = self._position
        self._check_weights()
        self._progress.show_validating()
        with self._saving_on_error():
            outcome = self._validation_figures() if self._job.rank == 0 else (None, 0)
        figures, self._signal = self._job.gather(outcome)[0]
        if figures is None:
            return
        loss = figures.get("valid_loss")
        if loss is not None and not math.isfinite(loss):
            self._diverged(f"the validation loss is {loss}")
        record = self._metrics.write(self._epochs_done(), self._optimizer.lr, figures)
        self._checkpoints.offer_best(figures)
        self._progress.say(self._metrics.summary(record, figures))
        # The extra validation where a run stops must not steer it, or stopping would change the result.
        if position.validation_due and self._settings.decay == "plateau" and loss is not None:
            self._follow_plateau(loss)
        position.validation_due, position.validated_step = 0, position.step
        self._save()

    def _validation_figures(self) -> tuple[Figures | None, int]:
        """Or None and the signal that cut validation short."""

        def heed_signal() -> None:
            if self._stop.signal:
                raise _Stopped

        try:
            return self._task.validate(heed_signal), 0
        except _Stopped:
            return None, self._stop.signal

    def _follow_plateau(self, loss: float) -> None:
        position = self._position
        if position.plateau_loss is None or loss < position.plateau_loss:
            position.plateau_loss, self._checkpoints.plateau_weights = loss, get_weights(self._net)
        else:
            position.rate_cuts += 1
            set_weights(self._net, self._checkpoints.plateau_weights)
            rate = position.learning_rate(self._settings, self._total_steps())
            self._progress.say(f"No better: back to the best weights, at lr {rate:.3g}")

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """For the user's code, between steps. An error in it, on any rank, costs no step that has been taken."""
        try:
            with self._job.failing_together(Exception, SystemExit):
                yield
        except (Exception, SystemExit) as error:
            step, settings = self._position.step, self._settings
            if self._checkpoints.saved_step != step:
                self._save()
            last, resume = printable(self._checkpoints.folder.last), settings.spell("resume", True)
            error.add_note(f"All {step:,} steps are saved in {last}. Mend this, and go on with {resume}.")
            raise

    def _save(self) -> None:
        self._check_weights()
        self._checkpoints.save_last()

    def _check_weights(self) -> None:
        """An update can overflow although its loss and gradient were finite."""
        finite = all(np.isfinite(array).all() for array in get_weights(self._net).values())
        if not all(self._job.gather(finite)):
            self._diverged("the updated weights are not finite")

    def _diverged(self, symptom: str) -> NoReturn:
        spell = self._settings.spell
        self._fail(
            f"Training diverged at step {self._position.step}: {symptom}. The last good checkpoint, of step "
            f"{self._checkpoints.saved_step}, is kept in {printable(self._checkpoints.folder.last)}. Start a new run "
            f"with a lower {spell('lr')} or {spell('clip_norm')}; `tnn check` shows each layer's range."
        )

    def _fail(self, message: str) -> NoReturn:
        self._metrics.plot()
        with self._job.failing_together():
            raise TNNError(message)

    def _make_optimizer(self) -> Optimizer:
        settings = self._settings
        decay, clip = settings.weight_decay, settings.clip_norm or None
        if settings.optimizer == "sgd":
            return SGD(self._net, settings.lr, momentum=settings.momentum, weight_decay=decay, clip_norm=clip)
        kind = AdamW if settings.optimizer == "adamw" else Adam
        return kind(self._net, settings.lr, weight_decay=decay, clip_norm=clip)

    def _epochs_done(self) -> float:
        return self._position.epoch + self._position.offset / self._epoch_end

    def _total_steps(self) -> int:
        """If the epochs to come are as long as this one."""
        position, settings, stride = self._position, self._settings, self._task.stride
        if settings.epochs is None:
            return settings.max_steps
        left = (settings.epochs - position.epoch) * math.ceil(self._epoch_end / stride) - position.offset // stride
        return position.step + left if settings.max_steps is None else min(position.step + left, settings.max_steps)

    def _introduce(self) -> None:
        say = self._progress.say
        say(f"Device: {self._net.device}" + (f", rank 0 of {self._job.size}" if self._job.size > 1 else ""))
        for line in self._task.introduce():
            say(line)
        resumed = f", resumed at step {self._position.step:,}" if self._position.step else ""
        say(f"Run: {self._total_steps():,} steps of {self._task.describe_step()}{resumed}")
        best = self._checkpoints.folder.best
        if not self._position.has_validated() and best.exists():
            say(f"The earlier {best} stays until this run has a model to put in its place.")
        if not self._metrics.can_plot:
            say("The curves will not be plotted. For curves.png, install TNN's plot extra or: pip install matplotlib")
