import os

import pytest
import torch


@pytest.fixture(scope="session")
def keras(tmp_path_factory):
    os.environ |= {"KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path_factory.mktemp("keras"))}
    import keras

    return keras.layers


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
