"""How PyTorch names its tensors."""

import re
from collections.abc import Container

RAW = "_raw"  # Weight dropout keeps the true weight under this suffix.
COUNTER = "num_batches_tracked"  # Changes no output.
CELL_TENSOR = re.compile(r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?P<place>_l\d+(?:_reverse)?)?")
_WEIGHT = re.compile(rf"(?:{CELL_TENSOR.pattern}|weight|bias|running_mean|running_var)(?:{RAW}|_orig|_g|_v)?")
# The modules that make one layer together with their submodules: from our parameters to their tensors.
BLOCK_TENSORS = {
    "Mamba": {
        "in_proj": "in_proj.weight",
        "conv_weight": "conv1d.weight",
        "conv_bias": "conv1d.bias",
        "x_proj": "x_proj.weight",
        "dt_proj": "dt_proj.weight",
        "dt_bias": "dt_proj.bias",
        "a_log": "A_log",
        "d": "D",
        "out_proj": "out_proj.weight",
    },
    "Attention": {
        "in_proj_weight": "in_proj_weight",
        "in_proj_bias": "in_proj_bias",
        "out_proj_weight": "out_proj.weight",
        "out_proj_bias": "out_proj.bias",
    },
}


def block_type(names: Container[str]) -> str | None:
    """Which of `BLOCK_TENSORS` a module with these tensors of its own is."""
    if "A_log" in names and "D" in names:
        return "Mamba"
    return "Attention" if "in_proj_weight" in names or "q_proj_weight" in names else None


def is_weight_name(name: str) -> bool:
    """Whether a module of a kind that converts may have such a tensor, plain or reparametrised."""
    return _WEIGHT.fullmatch(name) is not None


def cell_names(depth: int, bidirectional: bool) -> list[str]:
    """PyTorch's suffixes for the cells of a stack, in its order."""
    return [f"l{level}{side}" for level in range(depth) for side in ("", "_reverse")[: 1 + bidirectional]]


def remedy_for(names: list[str]) -> str | None:
    """How to get plain weights, if these names show a reparametrised or quantised module."""
    for pattern, remedy in [
        (r"(^|\.)parametrizations\.", "It is parametrised: call torch.nn.utils.parametrize.remove_parametrizations"),
        (r"_mask$", "It is pruned: call torch.nn.utils.prune.remove"),
        (r"_g$", "It has weight norm: call torch.nn.utils.remove_weight_norm"),
        (r"_u$", "It has spectral norm: call torch.nn.utils.remove_spectral_norm"),
        (r"_packed_params|_all_weight_values|weight_scale|zero_point", "It is quantised: turn it back into floats"),
        (r"(^|\.)lora_", "It has a LoRA adapter: merge that"),
    ]:
        if any(re.search(pattern, name) for name in names):
            return f"{remedy} first."
    return None
