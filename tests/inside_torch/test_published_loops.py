"""Published models, with their source unchanged, under `fuse_loops`."""

import pytest
import torch
from plain_loop import assert_same, steps_in_kernels
from plain_model import outcome

import tnn.torch
from benchmarks import published_models

WIDTHS = {"cfc": 12, "cfc_with_spans": 12, "ltc": 16, "ltc_with_spans": 16, "mamba": 8, "rwkv": 8, "predictor": 8}
WIDTHS |= {"light_gru": 8, "crf": 5, "spiking": 24, "translator": 8}


def made(name, width=None):
    torch.manual_seed(0)
    try:
        return getattr(published_models, name)(width or WIDTHS[name])
    except ImportError:
        if name in ("predictor", "light_gru"):
            pytest.skip("pip install --no-deps torchaudio speechbrain")
        raise


@pytest.mark.parametrize("name", WIDTHS)
def test_outputs_and_gradients_over_modes_and_sizes(name):
    (plain, arguments), (model, _) = made(name), made(name)
    fused = tnn.torch.fuse_loops(model, strict=True, backend="native" if name in ("mamba", "crf") else "numpy")
    for is_training, rows, steps in (True, 3, 9), (True, 5, 18), (False, 1, 7):
        given = arguments(rows, steps)
        with steps_in_kernels() as counts:
            found = outcome(fused.train(is_training), model, given)[0]
        assert_same(found, outcome(plain.train(is_training), plain, given)[0])
        assert counts and min(counts) >= steps - 4
    assert all(record.fused or "too few" in record.reason for record in tnn.torch.report(fused))


@pytest.mark.parametrize("name", ["mamba", "rwkv"])
def test_generation_with_a_cache(name):
    model, arguments = made(name)
    fused, options = tnn.torch.fuse_loops(model.eval(), backend="numpy"), {"max_new_tokens": 5, "use_cache": True}
    options |= {"inputs": arguments(2, 9)[0], "output_logits": True, "return_dict_in_generate": True}
    with steps_in_kernels() as counts:
        found = fused.generate(**options).logits
    torch.testing.assert_close(found, model.generate(**options).logits)
    assert counts == [6, 6]


def test_a_decoder_that_feeds_on_its_own_choice():
    model, arguments = made("translator")
    given = arguments(3, 9)[:1]
    assert_same(*(outcome(own, model, given)[0] for own in (tnn.torch.fuse_loops(model, strict=True), model)))


def test_a_model_with_no_loop_over_time():
    model, arguments = made("transformer", 8)
    given, fused = arguments(2, 20), tnn.torch.fuse_loops(model, strict=True)
    assert torch.equal(fused(*given).logits, model(*given).logits)
    assert not any(record.fused for record in tnn.torch.report(fused))
