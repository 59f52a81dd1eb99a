"""The signatures of the kernels in kernels/. Those with the same files are compiled together."""

from tnn._codegen.kernels import CHUNK, FLOAT, LONG, READ, WRITTEN, Kernel, Type

Arguments = dict[str, Type]

_FEED, _WHOLE_NUMBERS = Type("int", is_pointer=True), Type("int", is_pointer=True, is_written=True)
_SMALL = "jobs.cl", "feed.cl", "stores.cl", "optimizer.cl"
_RUNS = "runs.cl", "ctc.cl"
_GPU = "jobs.cl", "gpu/products.cl"
_CPU_PRODUCTS = "jobs.cl", "cpu/blocks.cl", "cpu/packing.cl", "cpu/products.cl"
_CPU_SMALL = "jobs.cl", "cpu/blocks.cl", "cpu/small.cl"
_CPU_GRADIENTS = "jobs.cl", "cpu/blocks.cl", "cpu/gradients.cl"

LIBRARY: list[Kernel] = []


def _kernel(name: str, files: tuple[str, ...], *parts: Arguments) -> Kernel:
    LIBRARY.append(Kernel(tuple(argument for part in parts for argument in part.items()), name, files))
    return LIBRARY[-1]


def _numbers(names: str) -> Arguments:
    return dict.fromkeys(names.split(), LONG)


def _array(name: str, kind: Type) -> Arguments:
    return {name: kind, f"{name}_origin": LONG}


def _sites(name: str, kind: Type) -> Arguments:
    """A row of floats for each site."""
    return _array(name, kind) | {f"{name}_pitch": LONG}


def _stepping(name: str, kind: Type) -> Arguments:
    """The same in a loop, where a store can hold one step only."""
    return _sites(name, kind) | {f"{name}_has_steps": LONG}


def _jobs(struct: str) -> Arguments:
    return {"jobs": Type(struct, is_pointer=True), "count": LONG}


_CHUNK = {"chunk": CHUNK}

AGES = _kernel(
    "ages",
    _SMALL,
    {"feed": _WHOLE_NUMBERS, "blank": READ},  # (pitch): what a site of padding holds
    _numbers("labelled oldest period"),  # The first is a column, or -1.
)
SLOWER_AGES = _kernel("slower_ages", _SMALL, {"feed": _WHOLE_NUMBERS, "fine": _FEED}, _numbers("labelled every"))
CARRY = _kernel(
    "carry", _SMALL, _CHUNK, {"stores": WRITTEN, "state": WRITTEN}, _numbers("half_size saves"), _jobs("CarryJob")
)
CLEAR = _kernel("clear", _SMALL, _CHUNK, {"gradients": WRITTEN, "always": LONG}, _jobs("ParameterJob"))
SCATTER = _kernel(
    "scatter",
    _SMALL,
    _CHUNK,
    _sites("source", READ),  # (sites, width)
    _sites("ids", READ),  # (sites)
    {"gradients": WRITTEN} | _numbers("origin vocab width seen"),  # (vocab, width), added to
    {"links": _WHOLE_NUMBERS},  # (vocab + sites), temporary: each id's first site, then each site's next one or -1
)
SUM_ROWS = _kernel(
    "sum_rows",
    _SMALL,
    _CHUNK,
    _stepping("x", READ) | _stepping("y", WRITTEN),  # (sites, width) each; y is overwritten
    _numbers("width over_steps only_emitted"),
)
DROP_WEIGHTS = _kernel(
    "drop_weights",
    _SMALL,
    _CHUNK,
    _array("source", READ) | _array("target", WRITTEN),  # (rows, width) each
    _numbers("rows width name threshold adds") | {"gain": FLOAT},
)
ASSIGN = _kernel("assign", _SMALL, _array("from", READ), _array("to", WRITTEN), _numbers("width"))

_NORM = {"gradients": READ, "sums": WRITTEN} | _jobs("ParameterJob")  # sums: one for each work-group, and then the norm
SUM_SQUARES = _kernel("sum_squares", _SMALL, _NORM)
UPDATE = _kernel(
    "update",
    _SMALL,
    _NORM,
    {"settings": READ},  # lr, weight_decay, clip_norm, decay1, 1 - decay1, 1 - decay2, correction, eps, shrink
    {"parameters": WRITTEN, "first": WRITTEN, "second": WRITTEN, "slots": LONG},  # Alike, if there are so many slots.
)

_OVER_RUNS = _CHUNK | {"fine": _FEED} | _numbers("every spans width") | _sites("x", READ) | _sites("y", WRITTEN)
POOL = _kernel("pool", _RUNS, _OVER_RUNS, _numbers("mode"))  # x is at the faster rate; y is overwritten.
UNPOOL = _kernel("unpool", _RUNS, _OVER_RUNS, _numbers("mode"))  # y is.
CTC = _kernel(
    "ctc",
    _RUNS,
    _OVER_RUNS,  # x: (the frames' sites, width), log scores
    _sites("ids", READ) | _numbers("ids_every"),  # (their own sites)
    _sites("seed", READ),  # (sites): the loss's gradient
    _numbers("blank zero_infinity goes_back"),
    {"scratch": WRITTEN} | _numbers("work_group_size segment"),
)

_PACK = {"weights": READ, "packed": WRITTEN} | _jobs("PackJob")  # packed is overwritten where the jobs say.
_MULTIPLY = (
    _CHUNK,
    _stepping("x", READ) | _numbers("shift"),  # (sites, parts, depth)
    _array("w", READ) | _numbers("group_size"),  # the right operands
    _stepping("y", WRITTEN),  # (sites, parts, width), overwritten
    _numbers("depth width groups repeats"),
)
_GRADIENTS = _CHUNK | _numbers("height width groups") | {"gradients": WRITTEN} | _jobs("GradientJob")
_MULTIPLY_TRANSPOSED = (
    _GRADIENTS,  # (groups, rows, width) for each job, added to or overwritten
    _sites("left", READ),  # (sites, parts, height)
    _sites("right", READ),  # (sites, parts, width)
    _numbers("gradient_is_left shift repeats"),
)

CPU_PACK = _kernel("pack", _CPU_PRODUCTS, _PACK)
CPU_MULTIPLY = _kernel(
    "multiply",
    _CPU_PRODUCTS,
    *_MULTIPLY,
    _numbers("w_pitch by_column") | {"scratch": WRITTEN},  # 0, if w is packed already; else as for `pack_columns`
)
CPU_MULTIPLY_TRANSPOSED = _kernel("multiply_transposed", _CPU_GRADIENTS, *_MULTIPLY_TRANSPOSED, {"scratch": WRITTEN})
PACK_SMALL = _kernel("pack_small", _CPU_SMALL, _PACK, _numbers("bits"))
MULTIPLY_SMALL = _kernel("multiply_small", _CPU_SMALL, *_MULTIPLY, _numbers("bits") | {"scratch": WRITTEN})

_SPLITS = {"splits": LONG, "split_sums": WRITTEN}  # (splits, groups, height, width)
GPU_PACK = _kernel("pack", _GPU, _PACK)
GPU_MULTIPLY = _kernel("multiply", _GPU, *_MULTIPLY)
GPU_MULTIPLY_TRANSPOSED = _kernel("multiply_transposed", _GPU, *_MULTIPLY_TRANSPOSED, _SPLITS)
ADD_SPLITS = _kernel("add_splits", _GPU, _GRADIENTS, _SPLITS)
