"""What a run starts from: a config, a trained network or its own checkpoint. Nothing is written here."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tnn import _model_file
from tnn._config.lua import is_shipped
from tnn._config.migration import as_version_1_meant
from tnn._config.plain import plain_table
from tnn._config.vars import load_with_vars
from tnn._engine import Extras, model_of
from tnn._errors import TNNError, printable, quoted
from tnn._graph import wire
from tnn._load import build, load
from tnn._model_file import ModelFile
from tnn._model_file.atomic import PathLike
from tnn._model_file.reading import is_model_path
from tnn._mpi import Job
from tnn._network import Network
from tnn._runtimes.selection import FLOAT32_ONLY
from tnn._training.checkpoints import get_weights, lasting_extras, set_weights
from tnn._training.position import Run, read_run
from tnn._training.run_folder import RunFolder
from tnn._training.settings import Settings

_Settings = TypeVar("_Settings", bound=Settings)
Table = Mapping[str, Any]


@dataclass
class Arguments:
    """Those that `fit` and `lm.train` share."""

    config: PathLike | Table | Network
    out: PathLike
    vars: Mapping[str, Any] | None
    settings: Mapping[str, Any]
    resume: bool
    overwrite: bool
    backend: str | None
    device: str | int | None
    progress: bool


class Start(Generic[_Settings]):
    """A task's maker asks it for the run and the network, and need not know whether they are new."""

    def __init__(self, arguments: Arguments, kind: type[_Settings], folder: RunFolder, job: Job) -> None:
        self.folder, self.job, self._arguments, self._kind = folder, job, arguments, kind
        self.vars, self.given = _plain_vars(arguments.vars), kind.check_given(arguments.settings)
        config = self._config = arguments.config
        if not isinstance(config, str | os.PathLike | Mapping | Network):
            raise TNNError(f"config must be a path, a shipped name, a dict or a trained model, not {quoted(config)}.")
        is_file = is_model_path(config)
        if self.vars and (is_file or isinstance(config, Network)):
            raise TNNError(f"A trained model's network is fixed, so {kind.spell_vars(self.vars)} would change nothing.")
        self.checkpoint = _model_file.read(folder.last) if arguments.resume else None
        self.earlier: Run[_Settings] | None = None
        """The run that is resumed."""
        if self.checkpoint:
            self.earlier = read_run(self.checkpoint, folder.last, kind)
            step, saved = self.earlier.position.step, self.checkpoint.config
            self.earlier.settings = self.earlier.settings.for_resumed_run(step, saved, self.given)
        if is_file:  # A resumed run has moved on from its weights, and holds its network.
            assert isinstance(config, str | os.PathLike)
            saved = self.checkpoint.config if self.checkpoint else {}
            self._config = saved or load(config, backend="numpy", batch_size=1, chunk_size=1)
        self._trained = self._config if isinstance(self._config, Network) else None

    @property
    def extras(self) -> Extras | None:
        """What the checkpoint, or else the trained network, keeps with its weights."""
        if self.checkpoint:
            return self.checkpoint.extras
        return model_of(self._trained).extras if self._trained else None

    def table(self, offered: Table) -> Table:
        """The config's. It may read the variables that are `offered`."""
        if isinstance(self._config, Network):
            return self._config.config
        if not isinstance(self._config, Mapping):
            return load_with_vars(self._config, (self.earlier.vars if self.earlier else {}) | self.vars, offered)
        if self.vars:
            raise TNNError("A dict reads no vars. Drop them, or pass the path of a .lua file.")
        return self._config

    def settings(self, table: Table, fixed: Table) -> _Settings:
        """`fixed` are what the data has settled already."""
        if self.earlier:
            return self.earlier.settings
        return self._kind.for_new_run(self._kind.in_config(table), {**fixed, **self.given})

    def network(self, table: Table, settings: _Settings) -> Network:
        """With this rank's share of the rows."""
        options = self._options(settings)
        if self.checkpoint:
            self._check_same_network(table, self.checkpoint)
            net = build(self.checkpoint, self.folder.last, **options)
        elif self._trained:
            net = Network(table, seed=settings.seed, lookahead=model_of(self._trained).options.lookahead, **options)
            set_weights(net, get_weights(self._trained))
        else:
            net = Network(table, seed=settings.seed, **options)
        model_of(net).extras = lasting_extras(self.extras or Extras())
        return net

    def check_given(self, settings: _Settings, **given: object) -> None:
        """A resumed run has `valid`, and any other such argument, just if it began with it."""
        if given["valid"] is None and settings.decay == "plateau" and not self.earlier:
            spell = settings.spell
            raise TNNError(
                f"The plateau schedule follows the validation loss. Give {spell('valid')}, or {spell('decay', 'none')}."
            )
        for name, value in given.items():
            if self.earlier and (value is None) != (self.earlier.digests.get(name) is None):
                started = "with" if value is None else "without"
                raise TNNError(
                    f"This run was started {started} {settings.spell(name)}, and must be resumed {started} it."
                )

    def run(self, settings: _Settings, digests: dict[str, str | None], change: Callable[[str], str]) -> Run[_Settings]:
        """`change` says how "train" or "valid" differs, if its digest is not the earlier run's."""
        if not self.earlier:
            return Run(settings, self.vars, digests)
        for name in "train", "valid":
            if digests.get(name) != self.earlier.digests.get(name):
                raise TNNError(
                    f"The data has changed: {change(name)} Resume with the data as it was, or start a new run on this "
                    f"with {printable(self.folder.last)} as its config."
                )
        return Run(settings, self.earlier.vars, digests, self.earlier.position)

    def _options(self, settings: _Settings) -> dict[str, Any]:
        """A network that was given in place of a config says where to run, unless the arguments do."""
        backend, device, given = self._arguments.backend, self._arguments.device, self._arguments.config
        dtype = self.checkpoint.dtype if self.checkpoint else self._trained.dtype.name if self._trained else "float32"
        own = model_of(given).options if isinstance(given, Network) else None
        if backend is None and device is None and isinstance(given, Network):
            backend, device = given.backend, model_of(given).options.device
        backend = backend or ("numpy" if dtype == "float64" else "auto")
        rows = self.job.rows(settings.batch_size)
        return {
            "batch_size": rows.stop - rows.start,
            "chunk_size": settings.chunk_size,
            "backend": backend,
            "device": device if device is not None or backend not in ("auto", "opencl") else self.job.device(),
            "threads": own.threads if own and backend in ("auto", "native") else None,
            "dtype": "float32" if backend in FLOAT32_ONLY else dtype,
        }

    def _check_same_network(self, table: Table, checkpoint: ModelFile) -> None:
        assert self.earlier
        plain, vars = plain_table(table)[0], self.earlier.vars
        asked = json.loads(json.dumps(plain))
        forms = asked, as_version_1_meant(asked)
        for part in "inputs", "layers", "connections":
            if all(form.get(part) != checkpoint.config.get(part) for form in forms):
                # A release may mend a shipped config. The run then goes on with the table that it has.
                if is_shipped(self._config) and vars | self.vars == vars and _has_parameters_of(plain, checkpoint):
                    return
                sets = f" and {printable(self._kind.spell_vars(vars))}" if vars else ""
                raise TNNError(
                    f"The config's {part} differ from those that this run was started with. Resume with the config "
                    f"as it was{sets}, or choose another {self._kind.spell('out')}."
                )


def _has_parameters_of(table: dict[str, Any], checkpoint: ModelFile) -> bool:
    shapes = {name: owned.parameter.shape for name, owned in wire(table).parameters.items()}
    return shapes == {name: array.shape for name, array in (checkpoint.params | checkpoint.statistics).items()}


def _plain_vars(vars: Mapping[str, Any] | None) -> dict[str, Any]:
    """As a checkpoint will hold them."""

    def convert(value: Any) -> object:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else os.fsdecode(value)

    try:
        return json.loads(json.dumps(dict(vars or {}), default=convert, sort_keys=True))
    except (TypeError, ValueError):
        raise TNNError(f"vars must map names to numbers, strings, booleans or lists, not {quoted(vars)}.") from None
