"""The counter that noise is drawn from outside training.

Its low 32 bits count steps, and the rest number a *series*, which is added to the seed. What runs beside the network,
such as a stream, takes over the rest of the present series. So its noise depends on nothing that happens meanwhile.
"""

from tnn._primitives.parameters import hash_name

SERIES = 2**32
COUNTERS = 2**63


def after(counter: int, steps: int) -> int:
    """So many steps on, in the same series."""
    return counter - counter % SERIES + (counter + steps) % SERIES


def key_for(counter: int, noise_key: int) -> int:
    return (noise_key + counter // SERIES) % 2**31


def counter_for(seed: int) -> int:
    """For a call that has a seed of its own."""
    return hash_name(seed) * SERIES
