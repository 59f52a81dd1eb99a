"""The model file: one safetensors file that holds a network and all that its training needs to go on."""

from tnn._model_file.contents import Extras, ModelFile
from tnn._model_file.reading import read
from tnn._model_file.writing import save

__all__ = ["Extras", "ModelFile", "read", "save"]
