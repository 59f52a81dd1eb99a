"""Makes TNN networks of the reference's random definitions."""

from reference.tensor_cases import OUTPUTS

import tnn


def registered(case):
    """The case's table, once its layers' types are known."""
    for name, layer in case.layers.items():
        register = tnn.layer(f"Random{name}", outputs=OUTPUTS, widths=lambda options, layer=layer: layer.widths)
        register(layer.definition(tnn.ops))
    return case.config
