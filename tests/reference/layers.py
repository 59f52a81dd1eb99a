"""Each layer type's ports, widths, parameters and arithmetic for one step, on (rows, width) tensors."""

import math

import torch
from torch.nn import functional

ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "hard_sigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "relu": torch.relu,
    "selu": torch.selu,
    "softplus": lambda x: functional.softplus(x, threshold=50),
    "identity": lambda x: x,
}
UNARY = {
    **{name: ACTIVATIONS[name.lower()] for name in ("Sigmoid", "Tanh", "ReLU", "SELU", "Softplus", "Identity")},
    "Softmax": lambda x: torch.softmax(x, 1),
    "Square": torch.square,
    "Sqrt": torch.sqrt,
    "Reciprocal": torch.reciprocal,
    "Exp": torch.exp,
    "Log": torch.log,
    "Abs": torch.abs,
    "StopGradient": torch.detach,
}
MANY_INPUTS = ("Add", "Multiply", "Maximum", "Concat", "Combiner", "Subtract", "Divide")
LOSSES = ("SoftmaxCE", "MSE", "SigmoidCE")
INPUT_PORTS = {
    "Embedding": ["ids"],
    "Parameter": [],
    "Constant": [],
    "RNN": ["x", "h_prev"],
    "GRU": ["x", "h_prev"],
    "LSTM": ["x", "h_prev", "c_prev"],
    "SoftmaxCE": ["logits", "label"],
    "MSE": ["x", "target"],
    "SigmoidCE": ["x", "target"],
    "CTC": ["logits", "labels"],
    **{kind: [] for kind in MANY_INPUTS},
}
OUTPUT_PORTS = {"RNN": ["h"], "GRU": ["h", "state"], "LSTM": ["h", "c"], "Split": []} | {k: ["loss"] for k in LOSSES}
OUTPUT_PORTS["CTC"] = ["loss"]
# For each cell, the output that an unwired input port loops back from.
IMPLICIT_LOOPS = {"RNN": {1: 0}, "GRU": {1: 1}, "LSTM": {1: 0, 2: 1}}


def input_ports(kind):
    return INPUT_PORTS.get(kind, ["x"])


def output_ports(kind):
    return OUTPUT_PORTS.get(kind, ["y"])


def output_widths(spec, widths):
    """The widths of a layer's outputs, or None while too few of its input `widths` are known."""
    kind, known = spec["type"], [width for width in widths if width is not None]
    if kind in (*LOSSES, "CTC"):
        return [1]
    if kind == "Split":
        return list(spec["dims"])
    if kind == "LSTM":
        return [spec.get("projection") or spec["dim"], spec["dim"]]
    if "dim" in spec:
        return [spec["dim"]] * len(output_ports(kind))
    if kind == "Mean" and spec.get("axis") != "batch":
        return [math.prod(spec["shape"]) // spec["shape"][spec["axis"] - 1] if "shape" in spec else 1]
    if kind == "Concat":
        return [sum(known)] if len(known) == len(widths) else None
    return known[:1] or None


def parameter_shapes(spec, width, dim):
    """The shapes of a layer's parameters, given the widths of its first input and its last output."""
    kind = spec["type"]
    if kind == "Embedding":
        return {"weight": (spec["vocab"], dim)}
    if kind == "Affine":
        weight = {"weight": (width, dim) if spec.get("transpose") else (dim, width)}
        return weight | ({"bias": (dim,)} if spec.get("bias", True) else {})
    if kind in IMPLICIT_LOOPS:
        return _cell_shapes(spec, width, dim)
    if kind == "Conv":
        return {"weight": (dim, width, spec["kernel"]), "bias": (dim,)}
    if kind == "DeltaNet":
        return {f"weight_{part}": (dim, width) for part in "qkv"} | {"weight_beta": (1, width)}
    vectors = {"Scale": "weight", "Bias": "bias", "Parameter": "value"}
    vectors |= {"LayerNorm": "weight bias", "BatchNorm": "weight bias"}
    return dict.fromkeys(vectors.get(kind, "").split(), (dim,))


def _cell_shapes(spec, width, dim):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[spec["type"]] * dim
    shapes = {"weight_ih": (gates, width), "weight_hh": (gates, spec.get("projection") or dim)}
    if spec["type"] != "GRU" or spec.get("integrate_bias"):
        shapes["bias"] = (gates,)
    elif spec.get("bias", True):
        shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)}
    if spec.get("peephole"):
        shapes |= {f"peephole_{gate}": (dim,) for gate in "ifo"}
    if spec.get("projection"):
        shapes["weight_hr"] = (spec["projection"], dim)
    if spec.get("layer_norm"):
        shapes |= {"norm_ih": (gates,), "norm_hh": (gates,), "norm_c": (dim,), "norm_c_bias": (dim,)}
    return shapes


def _standardised(x, eps=1e-5):
    centred = x - x.mean(1, keepdim=True)
    return centred / torch.sqrt(centred.square().mean(1, keepdim=True) + eps)


def _activations(spec):
    return ACTIVATIONS[spec.get("recurrent_activation", "sigmoid")], ACTIVATIONS[spec.get("activation", "tanh")]


def _lstm(spec, p, x, h, c):
    gate, squash = _activations(spec)
    from_x, from_h = x @ p["weight_ih"].T, h @ p["weight_hh"].T
    if spec.get("layer_norm"):
        from_x, from_h = _standardised(from_x) * p["norm_ih"], _standardised(from_h) * p["norm_hh"]
    i, f, g, o = (from_x + from_h + p["bias"]).chunk(4, 1)
    c = gate(f + c * p.get("peephole_f", 0)) * c + gate(i + c * p.get("peephole_i", 0)) * squash(g)
    shown = _standardised(c) * p["norm_c"] + p["norm_c_bias"] if spec.get("layer_norm") else c
    h = gate(o + c * p.get("peephole_o", 0)) * squash(shown)
    return [h @ p["weight_hr"].T if spec.get("projection") else h, c]


def _gru(spec, p, x, h):
    gate, squash = _activations(spec)
    x_r, x_z, x_n = (x @ p["weight_ih"].T + p.get("bias_ih", p.get("bias", 0))).chunk(3, 1)

    def recurrent(value):
        return (value @ p["weight_hh"].T + p.get("bias_hh", 0)).chunk(3, 1)

    h_r, h_z, h_n = recurrent(h)
    r, z = gate(x_r + h_r), gate(x_z + h_z)
    n = squash(x_n + (r * h_n if spec.get("reset_after", True) else recurrent(r * h)[2]))
    state = z * h + (1 - z) * n
    return [state, state]


def _delta_net(spec, p, x, state):
    """With one head, and no gate."""
    q, k, v = (functional.silu(x @ p[f"weight_{part}"].T)[..., None] for part in "qkv")
    q, k = (each / torch.sqrt(each.square().sum(1, keepdim=True) + 1e-6) for each in (q, k))
    state, beta = state.reshape(-1, spec["dim"], spec["dim"]), torch.sigmoid(x @ p["weight_beta"].T)[..., None]
    state = state + beta * (v - state @ k) @ k.mT
    return [(state @ q)[..., 0] / spec["dim"] ** 0.5, state.flatten(1)]


def _mean(spec, x):
    if spec.get("axis") == "batch":
        return x.mean(0, keepdim=True).expand_as(x)
    if "shape" not in spec:
        return x.mean(1, keepdim=True)
    return x.reshape(-1, *spec["shape"]).mean(spec["axis"]).reshape(len(x), -1)


def step(spec, p, inputs):
    """A layer's outputs for the rows that count. BatchNorm has state, so the network does that one."""
    kind, x = spec["type"], inputs[0] if inputs else None
    match kind:
        case "LSTM":
            return _lstm(spec, p, *inputs)
        case "GRU":
            return _gru(spec, p, *inputs)
        case "DeltaNet":
            return _delta_net(spec, p, *inputs)
        case "Conv":
            y = functional.conv1d(torch.stack(inputs, 2), p["weight"], p["bias"])[..., 0]
        case "Split":
            return list(x.split(list(spec["dims"]), 1))
        case "RNN":
            y = x @ p["weight_ih"].T + inputs[1] @ p["weight_hh"].T + p["bias"]
            y = ACTIVATIONS[spec.get("activation", "tanh")](y)
        case "Embedding":
            y = torch.where(x >= 0, p["weight"][x[:, 0]], 0)
        case "Affine":
            y = x @ (p["weight"] if spec.get("transpose") else p["weight"].T) + p.get("bias", 0)
        case "Scale":
            y = x * p["weight"]
        case "Bias":
            y = x + p["bias"]
        case "Parameter":
            y = p["value"][None]
        case "Constant":
            y = torch.full((1, spec["dim"]), spec["value"], dtype=torch.float64)
        case "Repeat":
            y = x.expand(-1, spec["dim"])
        case "Add":
            y = sum(inputs)
        case "Multiply":
            y = math.prod(inputs)
        case "Maximum":
            y = x
            for other in inputs[1:]:
                y = torch.where(y >= other, y, other)
        case "Concat":
            y = torch.cat(inputs, 1)
        case "Combiner":
            y = sum(weight * value for weight, value in zip(spec["weights"], inputs, strict=True))
        case "Subtract":
            y = x - inputs[1]
        case "Divide":
            y = x / inputs[1]
        case "Transpose":
            y = x.reshape(-1, *spec["shape"]).permute(0, *range(len(spec["shape"]), 0, -1)).reshape(x.shape)
        case "Mean":
            y = _mean(spec, x)
        case "Dropout" | "Subsample" | "Upsample":
            y = x
        case "LayerNorm":
            y = _standardised(x, spec.get("eps", 1e-5)) * p["weight"] + p["bias"]
        case "SoftmaxCE":
            y = functional.cross_entropy(x, inputs[1][:, 0], reduction="none", ignore_index=-1)[:, None]
        case "MSE":
            y = (x - inputs[1]).square().mean(1, keepdim=True)
        case "SigmoidCE":
            y = functional.binary_cross_entropy_with_logits(x, inputs[1], reduction="none").mean(1, keepdim=True)
        case _:
            y = UNARY[kind](x)
    return [y]
