"""The sparse backward pass gives what plain torch gives."""

import os
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, Crash, at_step, config, crash, last_weights, process, same_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import cnncli

if sys.platform == "darwin":
    pytest.skip("the sparse backward pass is not used on macOS", allow_module_level=True)

from cnncli.nn.sparse import ConvPool, accelerated

pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    """So that the kernels share out their work. Later tests get their number back, since it changes rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    accelerated(nn.Sequential(), is_bf16=False)  # started by a bare `ConvPool`, Numba would pick the number
    yield
    torch.set_num_threads(before)


def both(plain, inputs, is_bf16=False):
    """The outputs and all gradients, in plain torch and through a ConvPool."""
    results = []
    for block in (plain, ConvPool(plain[0], plain[1], has_relu=len(plain) == 3)):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
            out = block(inputs)
        weights = torch.randint(-2, 3, out.shape, generator=torch.Generator().manual_seed(0))
        wanted = [tensor for tensor in (inputs, *plain.parameters()) if tensor.requires_grad]
        results.append([out.float(), *torch.autograd.grad(out, wanted, weights.to(out.dtype))])
    return results


@settings(max_examples=150)
@given(
    st.sampled_from([1, 3, 4, 5, 16, 23, 40]),
    st.sampled_from([16, 17, 32, 50, 64, 70, 130]),
    pairs(1, 5),
    pairs(1, 2),
    pairs(0, 2),
    st.just((2, 2)) | pairs(1, 3),
    st.none() | pairs(1, 3),
    pairs(0, 22),
    st.integers(1, 3),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_any_shape_with_many_ties_gives_torchs_outputs_and_gradients(
    channels, filters, kernel, stride, padding, window, step, spare, images, flags
):
    has_relu, has_bias, is_bf16, needs_grad = flags
    torch.manual_seed(0)
    conv = nn.Conv2d(channels, filters, kernel, stride, padding, bias=has_bias).to(memory_format=torch.channels_last)
    # Small whole numbers tie often, and add up exactly in any order, so both must pick the very same winners.
    for weight in conv.parameters():
        weight.data.copy_(torch.randint(-1, 2, weight.shape))
    sides = [k + (w - 1) * s + more for k, w, s, more in zip(kernel, window, stride, spare, strict=True)]
    inputs = torch.randint(-1, 2, (images, channels, *sides)).float().requires_grad_(needs_grad)
    expected, found = both(nn.Sequential(conv, nn.MaxPool2d(window, step), *[nn.ReLU()] * has_relu), inputs, is_bf16)
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found, expected, atol=0, rtol=2**-7 if is_bf16 else 0)  # torch rounds its sums to bf16


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("nan", [float("nan"), -float("nan")])
def test_nan_passes_through_as_in_torch(channels, nan):
    torch.manual_seed(0)
    inputs = torch.randn(2, channels, 9, 9)
    inputs[1, 1, 4, 5] = nan
    expected, found = both(nn.Sequential(nn.Conv2d(channels, 16, 3), nn.MaxPool2d(2), nn.ReLU()), inputs)
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    assert found[1].isnan().any()


def test_no_vector_is_read_or_written_out_of_bounds():
    """Numba checks plain indexing on request, but not our vectors. Here checked slices stand in for them."""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    result = process(sys.executable, ROOT / "tests/sparse_bounds.py", env=environment)
    assert result.stdout.strip() == b"in bounds", result.stderr.decode()


def test_only_blocks_that_gain_are_replaced():
    def kinds(*layers, is_bf16=False):
        network = cnncli.build({"model": [*layers, "flatten"]}, 2)
        return [type(module) for module in accelerated(network, is_bf16)][1:-2]

    assert kinds({"conv": 32}, "pool", {"conv": 64}, "pool", is_bf16=True) == [ConvPool, ConvPool]
    normed = [{"conv": 32}, {"conv": {"filters": 32, "activation": "linear"}}, "pool", "batchnorm"]
    assert [ConvPool in kinds(*normed, is_bf16=is_bf16) for is_bf16 in (False, True)] == [True, False]
    for conv in ({"filters": 8}, {"dilation": 2}, {"batchnorm": True}, {"padding": 1, "padding_mode": "reflect"}):
        assert ConvPool not in kinds({"conv": conv}, "pool")


def test_a_long_run_trains_as_in_plain_torch_and_resumes_exactly(pets, monkeypatch, quick):
    layers = [{"conv": {"filters": 16, "padding": "same"}}, "pool", {"conv": 32}, "pool", "flatten"]
    values = config(pets, layers, {"rotate": 10}, optimizer="sgd", ema=0.9)
    short = cnncli.train(values)
    monkeypatch.setattr("cnncli.training.learner.WORK_TO_REPAY_NUMBA", 0)
    unbroken = cnncli.train(values)
    with at_step(15, crash), pytest.raises(Crash):
        cnncli.train(values, out="broken")
    assert same_weights(unbroken, cnncli.train(resume="broken")) and not same_weights(unbroken, short)
    for name, weight in last_weights(short).items():
        np.testing.assert_allclose(last_weights(unbroken)[name], weight, atol=1e-4)
    monkeypatch.setitem(sys.modules, "cnncli.nn.sparse", None)  # as without Numba
    assert same_weights(short, cnncli.train(values))
