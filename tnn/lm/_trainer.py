"""The training loop. Every rank runs it in step, and every decision rests on figures that all of them share."""

import math
import time
from typing import NoReturn

import numpy as np

from tnn._engine import model_of
from tnn._errors import TNNError, printable
from tnn._mpi import Job
from tnn._optimizers import SGD, Adam, Optimizer
from tnn.lm._batching import PackedText, training_rows
from tnn.lm._checkpoints import Checkpoints, get_weights, set_weights
from tnn.lm._metrics import Metrics, summary
from tnn.lm._preparation import Prepared
from tnn.lm._progress import Progress
from tnn.lm._run_folder import RunFolder
from tnn.lm._scoring import evaluation_rows, log_probabilities
from tnn.lm._settings import UNIT_NAMES
from tnn.lm._signals import StopSignal


class _Stopped(Exception):
    """A signal came during validation."""


class Trainer:
    def __init__(self, prepared: Prepared, folder: RunFolder, job: Job, stop: StopSignal, visible: bool) -> None:
        self._model, self._net = prepared.model, prepared.model.network
        self._settings, self._position = prepared.run.settings, prepared.run.position
        self._text, self._valid_text = prepared.text, prepared.valid_text
        self._origins = prepared.origins
        self._job, self._stop = job, stop
        self._signal = 0  # the one that all ranks have heard of
        self._outputs = [name for name in ("loss", "penalty") if name in self._net.outputs]
        self._rows = self._lay_out_epoch()
        with job.failing_together():
            self._optimizer = self._make_optimizer()
        self._checkpoints = Checkpoints(folder, self._model, self._optimizer, prepared.run, job)
        if prepared.checkpoint is None:
            self._checkpoints.start()
        else:
            self._checkpoints.resume(prepared.checkpoint)
        self._metrics = Metrics(folder, self._position, job, has_penalty="penalty" in self._outputs)
        self._progress = Progress(self._position.step, self._total_steps(), visible=visible and job.rank == 0)

    def run(self) -> int:
        """Train to the end, or until a signal comes. Return that signal's number, or 0."""
        position, settings, folder = self._position, self._settings, self._checkpoints.folder
        with self._progress:
            self._introduce()
            if position.is_final(settings) and position.validated_step == position.step:
                self._progress.say("This run is finished. To train further, raise --epochs or --max-steps.")
                return 0
            if self._net.backend == "opencl":
                self._progress.say("The first step takes a while if this network's kernels are not compiled yet.")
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
                self._progress.say(f"Stopped at step {position.step} and saved {folder.last}. Go on with --resume.")
            self._metrics.plot()
        return self._signal

    def _take_step(self) -> None:
        net, position, settings, started = self._net, self._position, self._settings, time.perf_counter()
        steps = settings.chunk_size
        chunk = self._rows.chunk(position.offset, steps + net.lookahead, self._job.rows(settings.batch_size))
        # The global sizes, so that a token weighs the same on any rank, and in a short last chunk.
        weight = 1 / (settings.batch_size * (steps if settings.average == "tokens" else 1))
        self._optimizer.lr = position.learning_rate(settings)
        with np.errstate(all="ignore"):  # What is not finite is reported below, once.
            outputs = net.propagate(chunk.feed, chunk.flags, train=True, outputs=self._outputs)
            net.backpropagate(dict.fromkeys(self._outputs, weight))
            self._job.sum_gradients(net)
            self._optimizer.step()
            grad_norm = self._optimizer.grad_norm
            sums = [np.sum(outputs.get(name, 0), dtype=np.float64) for name in ("loss", "penalty")]
        news = [np.count_nonzero(chunk.flags[:steps]), self._stop.signal > 0, self._checkpoints.is_due()]
        loss, penalty, any_norm, tokens, stop, save = self._job.sum([*sums, grad_norm, *news]).tolist()
        position.step += 1
        for name, value in (("loss", loss), ("penalty", penalty), ("gradient's norm", any_norm)):
            if not math.isfinite(value):
                self._diverged(f"the {name} is {value}")
        seconds = time.perf_counter() - started
        self._metrics.count_step(int(tokens), loss, penalty, float(grad_norm), seconds)
        self._progress.advance(position.step, int(tokens), loss, seconds)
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
        position.offset += self._settings.chunk_size
        if position.offset >= self._rows.length:
            position.epoch, position.offset = position.epoch + 1, 0
            self._rows = self._lay_out_epoch()
        position.validation_due = int(position.step % every == 0 if every else position.offset == 0)

    def _validate(self) -> None:
        position = self._position
        self._check_weights()
        loss = None
        if self._valid_text is not None:
            self._progress.show_validating()
            loss, self._signal = self._job.on_first(self._validation_loss)
            if loss is None:
                return
            if not math.isfinite(loss):
                self._diverged(f"the validation loss is {loss}")
        record = self._metrics.write(self._epochs_done(), self._optimizer.lr, loss)
        self._checkpoints.offer_best(loss)
        self._progress.say(summary(record, self._model.vocabulary.unit))
        # The extra validation where a run stops must not steer it, or stopping would change the result.
        if position.validation_due and self._settings.decay == "plateau" and loss is not None:
            self._follow_plateau(loss)
        position.validation_due, position.validated_step = 0, position.step
        self._save()

    def _validation_loss(self) -> tuple[float | None, int]:
        """The loss per token, or None and the signal that cut validation short."""

        def heed_signal() -> None:
            if self._stop.signal:
                raise _Stopped

        assert self._valid_text is not None
        rows = evaluation_rows(self._valid_text, self._settings.batching)
        try:
            total = log_probabilities(self._net, rows, before_chunk=heed_signal).sum()
        except _Stopped:
            return None, self._stop.signal
        return float(-total / (len(self._valid_text) - 1)), 0

    def _follow_plateau(self, loss: float) -> None:
        position = self._position
        if position.plateau_loss is None or loss < position.plateau_loss:
            position.plateau_loss, self._checkpoints.plateau_weights = loss, get_weights(self._net)
        else:
            position.rate_cuts += 1
            set_weights(self._net, self._checkpoints.plateau_weights)
            self._progress.say(
                f"No better: back to the best weights, at lr {position.learning_rate(self._settings):.3g}"
            )

    def _save(self) -> None:
        self._check_weights()
        self._checkpoints.save_last()

    def _check_weights(self) -> None:
        """An update can overflow although its loss and gradient were finite."""
        finite = all(np.isfinite(array).all() for array in get_weights(self._net).values())
        if not all(self._job.gather(finite)):
            self._diverged("the updated weights are not finite")

    def _diverged(self, symptom: str) -> NoReturn:
        self._metrics.plot()
        with self._job.failing_together():
            raise TNNError(
                f"Training diverged at step {self._position.step}: {symptom}. The last good checkpoint, of step "
                f"{self._checkpoints.saved_step}, is kept in {printable(self._checkpoints.folder.last)}. "
                "Start a new run with a lower --lr or --clip-norm; `tnn check` shows each layer's range."
            )

    def _make_optimizer(self) -> Optimizer:
        settings = self._settings
        decay, clip = settings.weight_decay, settings.clip_norm or None
        if settings.optimizer == "sgd":
            return SGD(self._net, settings.lr, momentum=settings.momentum, weight_decay=decay, clip_norm=clip)
        return Adam(self._net, settings.lr, weight_decay=decay, clip_norm=clip)

    def _lay_out_epoch(self) -> PackedText:
        settings = self._settings
        return training_rows(self._text, settings.batching, settings.batch_size, settings.seed, self._position.epoch)

    def _epochs_done(self) -> float:
        return self._position.epoch + self._position.offset / self._rows.length

    def _total_steps(self) -> int:
        settings = self._settings
        by_epochs = settings.epochs and settings.epochs * math.ceil(self._rows.length / settings.chunk_size)
        return min(limit for limit in (by_epochs, settings.max_steps) if limit is not None)

    def _introduce(self) -> None:
        say, vocabulary, settings = self._progress.say, self._model.vocabulary, self._settings
        say(f"Device: {self._net.device}" + (f", rank 0 of {self._job.size}" if self._job.size > 1 else ""))
        for name, text, origin in zip(
            ("Training", "Validation"), (self._text, self._valid_text), self._origins, strict=True
        ):
            if text is not None:
                unknown = np.count_nonzero(text == vocabulary._unknown_id)
                say(f"{name} text: {len(text) - 1:,} tokens, {unknown:,} unknown{origin and f', from {origin}'}")
        parameters = model_of(self._net).wiring.parameter_count
        say(f"Model: {parameters:,} parameters, a vocabulary of {len(vocabulary):,} {UNIT_NAMES[vocabulary.unit]}s")
        resumed = f", resumed at step {self._position.step:,}" if self._position.step else ""
        say(f"Run: {self._total_steps():,} steps of {settings.batch_size} x {settings.chunk_size} tokens{resumed}")
        best = self._checkpoints.folder.best
        if not self._position.has_validated() and best.exists():
            say(f"The earlier {best} stays until this run has a model to put in its place.")
        if not self._metrics.can_plot:
            say("The curves will not be plotted. For curves.png, install TNN's plot extra or: pip install matplotlib")
