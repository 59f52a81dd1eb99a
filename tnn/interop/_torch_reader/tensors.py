"""A module's tensors, none of which may go unread."""

import numpy as np

from tnn._errors import TNNError, quoted
from tnn.interop._foreign import float_array
from tnn.interop._torch_reader.checkpoint import SavedModule
from tnn.interop._torch_reader.modules import CONVERTIBLE
from tnn.interop._torch_reader.names import COUNTER, remedy_for


class Tensors:
    def __init__(self, saved: SavedModule) -> None:
        self.saved, self.label = saved, saved.label
        self._unread = [name for name in saved.tensors if name != COUNTER]

    def __contains__(self, name: str) -> bool:
        return name in self.saved.tensors

    def read(self, name: str, axes: tuple[int, ...]) -> np.ndarray:
        if name not in self:
            raise self._not_plain(f"has no tensor {quoted(name)}")
        self._unread = [other for other in self._unread if other != name]
        stored_as = self.saved.keys[name][-1].rpartition(".")[2]
        return float_array(self.saved.tensors[name], axes, f"{stored_as} of {self.label}")

    def refuse_unread(self) -> None:
        if self._unread:
            raise self._not_plain(f"has the extra tensor {quoted(self.saved.keys[self._unread[0]][-1])}")

    def _not_plain(self, fault: str) -> TNNError:
        remedy = remedy_for(list(self.saved.tensors)) or "Fold any reparametrisation into plain weights first."
        return TNNError(f"{self.label} {fault}, so it is none of the plain {CONVERTIBLE}. {remedy}")
