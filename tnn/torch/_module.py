"""`tnn.torch.Module`."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from tnn._config.plain import Config
from tnn._engine import checks, model_of
from tnn._engine.model import Model
from tnn._engine.state import AGE
from tnn._errors import TNNError, quoted
from tnn._graph.lowering import lower
from tnn._graph.type_choice import PinnedTable
from tnn._network import Network
from tnn._primitives.parameters import DrawMask, MatMul, Noise
from tnn._primitives.types import INDEX, Key
from tnn._training.checkpoints import lasting_extras
from tnn.torch._arguments import WHOLE, check_mode, checked_lengths, dense
from tnn.torch._runner import CallOptions, Runner, Tensors


class Module(nn.Module):
    """Any TNN network, with its parameters as `nn.Parameter`s and its running statistics as buffers.

        module = tnn.torch.Module(tnn.load_config("lstm_lm", vocab=65))
        outputs, state = module({"tokens": x, "targets": y})

    The keys of its `state_dict` are those of `net.params` and `net.statistics`.

    Args:
        config: What `tnn.Network` takes; or a network, whose weights are then copied.
        seed: Decides the initial parameters. Masks and noise are seeded from PyTorch's generator.
        backend: As for `tnn.Network`.
        device: The same. The tensors stay on the CPU.
        threads: As for `tnn.torch.fuse`.
    """

    def __init__(
        self,
        config: Config | Network,
        seed: int = 0,
        *,
        backend: str = "auto",
        device: str | int | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        given = config if isinstance(config, Network) else None
        table: Any = _table(model_of(given)) if given else config
        net = Network(table, seed=seed, backend=backend, device=device, threads=threads)
        self._runner = Runner(model_of(net))
        self._draws: dict[bool, bool] = {}
        weights = given or net
        model_of(net).extras = lasting_extras(model_of(weights).extras)
        self._lookahead = model_of(weights).options.lookahead
        for name, owned in model_of(net).wiring.parameters.items():
            holder, key = self._place_of(name)
            if name in weights.statistics:
                holder._buffers[key] = torch.tensor(weights.statistics[name], dtype=torch.float32)
            else:
                value = torch.tensor(weights.params[name], dtype=torch.float32)
                holder._parameters[key] = nn.Parameter(value, owned.parameter.learned)

    @torch.compiler.disable
    def forward(
        self,
        feed: Mapping[Any, Tensor],
        state: Mapping[str, Tensor] | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        *,
        outputs: Iterable[Key] | None = None,
    ) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
        """The outputs as (steps, rows, width), and the state to go on from. Gradients pass through both.

        An output with one value for each sequence takes each row as a whole one, and lies at its last step.

        Args:
            feed: For each input, a (steps, rows, width) tensor, or (steps, rows) whole numbers for an index.
            state: What an earlier call returned. By default each row starts a sequence.
            lengths: Each row's steps. Past them its outputs are 0 (an index, -1), and its state is that at its end.
            outputs: The outputs to compute. By default, all that the inputs fed are enough for.
        """
        check_mode()
        if torch.is_autocast_enabled("cpu"):
            raise TNNError(
                'tnn.torch works in float32, but autocast is on. Call it within torch.autocast("cpu", enabled=False).'
            )
        for name in (name for name, layer in self.named_modules() if layer.training != self.training):
            raise TNNError(
                f"The layer {quoted(name)} is in another mode than its network. Call train() or eval() on the whole."
            )
        model = self._runner.model
        inputs = self._inputs(feed)
        keys = model.output_keys(outputs)
        if outputs is None:
            keys = tuple(key for key in keys if inputs.keys() >= set(model.needs.of_outputs((key,)))) or keys
        for key in (*model.needs.of_outputs(keys), *model.needs.of_later_chunks(self.training, inputs)):
            if key not in inputs:
                raise TNNError(
                    f"The feed lacks the input {quoted(key)}. Add it, or ask only for outputs that do without."
                )
        if not isinstance(state, Mapping | None):
            raise TNNError(
                f"The state is a {type(state).__name__}. Give the dict that an earlier call returned, or None."
            )
        state = {key: _check_tensor(f"The state {quoted(key)}", part) for key, part in (state or {}).items()}
        if (pooled := [key for key in keys if key in model.per_sequence]) and AGE in state and state[AGE].any():
            raise TNNError(
                f"The output {quoted(pooled[0])} has one value for each sequence, but the state goes on from an "
                "earlier call. Give each row's whole sequence with no state, or ask for other outputs."
            )
        steps, rows = next(iter(inputs.values())).shape[:2]
        options = CallOptions(
            keys, rows, steps, checked_lengths(lengths, steps, rows), self.training, draws=self._is_random()
        )
        weights = self._weights()
        for name, tensor in weights.items():
            if name in model.weights.statistics:
                weights[name] = tensor.clone()  # Autograd saves it, and it is about to change.
        results = self._runner(Tensors(inputs, state, {}, weights), options)
        for name, value in results.statistics.items():
            holder, key = self._place_of(name)
            getattr(holder, key).copy_(value)
        return results.outputs, results.state

    def network(
        self,
        batch_size: int = 1,
        chunk_size: int = 32,
        *,
        seed: int | None = None,
        backend: str | None = None,
        schedule: str = "fused",
        device: str | int | None = None,
        lookahead: int | None = None,
        dtype: DTypeLike = "float32",
        disable: Iterable[str] = (),
        threads: int | None = None,
    ) -> Network:
        """A `tnn.Network` with a copy of the present weights. The arguments are those that follow the config there.

        By default it has this module's seed and, in float32, its backend, device and threads. If the module was made
        from a network, this has that one's look-ahead, metadata and vocabulary.
        """
        model = self._runner.model
        if backend is None and dtype in ("float32", np.float32):
            backend, device = model.options.backend, model.options.device if device is None else device
            threads = threads or model.options.threads
        net = Network(
            _table(model),
            batch_size,
            chunk_size,
            seed=model.options.seed if seed is None else seed,
            backend="auto" if backend is None else backend,
            schedule=schedule,
            device=device,
            lookahead=self._lookahead if lookahead is None else lookahead,
            dtype=dtype,
            disable=disable,
            threads=threads,
        )
        model_of(net).extras = lasting_extras(model.extras)
        for name, tensor in self._weights().items():
            (net.statistics if name in net.statistics else net.params)[name] = tensor.numpy(force=True)
        return net

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runner": self._runner.model}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {"_runner": Runner(attributes["_runner"])})

    def _inputs(self, feed: Any) -> dict[Key, Tensor]:
        widths = self._runner.model.wiring.inputs
        if not isinstance(feed, Mapping) or not feed:
            raise TNNError(f"The feed is {quoted(feed)}. Give a dict of tensors with the keys {quoted(list(widths))}.")
        for key, tensor in feed.items():
            what, is_index = f"The input {quoted(key)}", widths[checks.choice("input", key, widths)] == INDEX
            if is_index and isinstance(tensor, Tensor) and tensor.dtype not in WHOLE:
                raise TNNError(f"{what} has the dtype {tensor.dtype}, but is an index. Convert it with .long().")
            if _check_tensor(what, tensor, WHOLE if is_index else (torch.float32,)).ndim < 2 or not tensor.numel():
                raise TNNError(f"{what} has shape {tuple(tensor.shape)}. Give it one step and one row, or more.")
        return dict(feed)

    def _weights(self) -> dict[str, Tensor]:
        weights = {}
        for name, owned in self._runner.model.wiring.parameters.items():
            holder, key = self._place_of(name)
            tensor = holder._parameters[key] if key in holder._parameters else getattr(holder, key)
            tensor = weights[name] = _check_tensor(f"The parameter {quoted(name)}", tensor)
            if tensor.shape != owned.parameter.shape:
                raise TNNError(
                    f"The parameter {quoted(name)} has shape {tuple(tensor.shape)}. Give it {owned.parameter.shape}."
                )
            if tensor.requires_grad and not owned.parameter.learned:
                raise TNNError(
                    f"{quoted(name)} requires a gradient, but the config freezes it. Take `frozen` out of that."
                )
        return weights

    def _place_of(self, name: str) -> tuple[nn.Module, str]:
        """Each layer is a submodule, even one whose name PyTorch would refuse."""
        holder: Any = self
        *layers, key = name.split(".")
        for layer in layers:
            if layer not in holder._modules:
                holder._modules[layer] = nn.Module()
            holder = holder._modules[layer]
        return holder, key

    def _is_random(self) -> bool:
        if self.training not in self._draws:
            kinds = [node.primitive for node in lower(self._runner.model.wiring, self.training).builder.nodes]
            drops = any(band.mask for kind in kinds if isinstance(kind, MatMul) for band in kind.matrix.bands)
            self._draws[self.training] = drops or any(isinstance(kind, DrawMask | Noise) for kind in kinds)
        return self._draws[self.training]


def _check_tensor(what: str, tensor: Any, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> Tensor:
    if not dense(what, tensor).is_cpu:
        raise TNNError(
            f"{what} is on the device {quoted(str(tensor.device))}. A tnn.torch.Module takes tensors on the CPU, "
            "whichever device it runs on: use .cpu()."
        )
    if tensor.dtype not in dtypes:
        raise TNNError(
            f"{what} has the dtype {tensor.dtype}, but tnn.torch works in float32. Convert it with .float()."
        )
    return tensor


def _table(model: Model) -> PinnedTable:
    return PinnedTable(copy.deepcopy(model.config), model.wiring.built_in_types, is_saved=False)
