"""The definitions in kernels/ that some C source uses, in C's own words."""

import re
from functools import cache

from tnn._codegen.sources import read_source
from tnn._primitives.whole import LIMB_BITS, Operation

_OWN = "plain/scalars.c", "plain/products.c"  # Their definitions take the place of the others.
_SHARED = "vectors.cl", "math.cl", "random.cl", "axes.cl", "whole.cl", "routines.cl"
_DEFINITION = re.compile(
    r"(?:^//.*\n)*^(?:#define (\w+)(?:.*\\\n)*.*\n|typedef union .* (\w+);\n"
    r"|(?:INLINE|OUT_OF_LINE) [^(]*?(\w+)\((?:.*\}\n|(?s:.*?)^\}\n))",
    re.MULTILINE,
)
_IN_THE_PRELUDE = "INLINE", "OUT_OF_LINE"
# No name may be one of the C library's, which a compiler knows.
_WORDS = {"vec": "float", "ivec": "int32_t", "uvec": "uint32_t", "uint": "uint32_t", "ulong": "uint64_t"}
_WORDS |= {"fabs": "size_of", "copysign": "with_sign", "sqrt": "root", "pow": "raised", "min": "smaller"}
_WORDS |= {"INFINITY": "ENDLESS", "NAN": "NO_NUMBER", "1UL": "(uint64_t)1", "1L": "(int64_t)1"}
_WORDS |= {f"EXACT_{each.name}": str(int(each)) for each in Operation} | {"LIMB_BITS": str(LIMB_BITS)}
_NEEDLESS = re.compile(
    r"__global |^ *(?:#pragma unroll|BARRIER;)\n|if \(THREAD == 0\) | \+ THREAD \* V|THREADS \* ", re.M
)


def in_plain_c(source: str, long: str = "int32_t") -> str:
    words = _WORDS | {"long": long}
    # C++ has had floats in hexadecimal only since 2017.
    source = re.sub(r"\b(0x1p-?\d+)f", lambda found: f"{float.fromhex(found[1]):.9e}f", _NEEDLESS.sub("", source))
    return re.sub(r"//.*|\w+", lambda found: words.get(found[0], found[0]), source)


def used_by(source: str) -> str:
    """Each after those that it uses."""
    definitions, found = _definitions(), dict[str, str]()

    def add(text: str, seen: set[str]) -> None:
        for name in re.findall(r"\w+", re.sub("//.*", "", text)):
            if name in definitions and name not in seen:
                seen.add(name)
                add(definitions[name], seen)
                found[name] = definitions[name]

    add(source, set(_IN_THE_PRELUDE))
    spaced = (text if text.count("\n") == 1 else f"\n{text}\n" for text in found.values())
    return "".join(spaced).replace("\n\n\n", "\n\n")


@cache
def _definitions() -> dict[str, str]:
    found: dict[str, str] = {}
    for file in _OWN + _SHARED:
        source = in_plain_c(read_source(file), "int64_t" if file == "whole.cl" else "int32_t")
        for match in _DEFINITION.finditer(source):
            found.setdefault(match[1] or match[2] or match[3], match[0])
    return found
