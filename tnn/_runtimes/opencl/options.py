"""All that reaches a driver's compiler besides the source."""

import os
import re

USERS = "PYOPENCL_BUILD_OPTIONS"
_OWN, _FLUSHING = "-cl-std=CL1.2 -w", "-cl-denorms-are-zero"
# These would cancel compensated sums, and take out the tests for NaN and infinity.
_UNSAFE = re.compile(r"-(cl-|f).*(fast|unsafe|finite-math|associative).*|-Ofast")
_DRIVERS_OWN = re.compile(
    r"POCL_(?!CACHE_DIR|AFFINITY|DEVICES|DEBUG|.*_COUNT).*|(AMD_OCL|CL_CONFIG|CLOVER|IGC|OCLGRIND|RUSTICL)_.*|Inject.*"
)


def build_options(keeps_subnormals: bool = False) -> str:
    users = os.environ.get(USERS, "").split()
    return " ".join(
        [_OWN, *[_FLUSHING] * (not keeps_subnormals), *(option for option in users if not _UNSAFE.fullmatch(option))]
    )


def compiler_settings() -> list[tuple[str, str]]:
    """The variables through which drivers take options of their own."""
    return sorted(item for item in os.environ.items() if _DRIVERS_OWN.fullmatch(item[0]))
