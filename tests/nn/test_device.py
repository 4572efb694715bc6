"""Choosing a device. There is no GPU to test on, so torch is made to report one, and its faults are imitated."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cnncli import UserError
from cnncli.nn.device import choose_device, full_precision, memory_format, portable_pooling


class Gpu(TorchFunctionMode):
    """Takes tensors that are sent to a GPU, keeps them on the CPU, and passes their convolutions through `fault`."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.held, self.devices = fault, [], set()

    def __torch_function__(self, function, _, arguments=(), options=None):
        if function is torch.Tensor.to and arguments[1].type != "cpu":
            self.held.append(arguments[0])
            self.devices.add(str(arguments[1]))
            return arguments[0]
        result = function(*arguments, **(options or {}))
        is_here = function is functional.conv2d and any(arguments[1] is tensor for tensor in self.held)
        return self.fault(result) if is_here else result


def no_kernel(_):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice.")


@pytest.fixture(params=["cuda", "mps"])
def listed(request, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param == "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * (request.param == "cuda"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: request.param == "mps")
    return request.param


def test_auto_takes_a_gpu_that_computes_as_the_cpu_does(listed):
    state = torch.get_rng_state()
    with Gpu(lambda maps: maps + 1e-5), torch.inference_mode():
        assert choose_device().type == listed
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (no_kernel, "no kernel image"),
        (lambda maps: maps * torch.nan, "differ from the CPU's"),
        (lambda maps: 2 * maps - maps.detach(), "differ from the CPU's"),  # right values, wrong gradient
    ],
)
def test_a_gpu_that_fails_its_trial_is_passed_over_or_refused_with_the_reason(listed, fault, reason, caplog):
    with Gpu(fault):
        assert choose_device().type == "cpu"
        assert reason in caplog.text
        with pytest.raises(UserError, match=reason):
            choose_device(listed)


@pytest.mark.parametrize("listed", ["cuda"], indirect=True)
def test_each_of_several_processes_tries_its_own_gpu_and_none_falls_back_alone(listed, monkeypatch):
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with Gpu(no_kernel) as gpu, pytest.raises(UserError, match="no kernel image"):
        choose_device()
    assert gpu.devices == {"cuda:1"}


def test_full_precision_holds_after_a_caller_has_set_the_precision():
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision
    conv.fp32_precision, matmul.fp32_precision = "ieee", "tf32"  # from here on, reading `allow_tf32` raises
    try:
        with full_precision():
            assert (conv.fp32_precision, matmul.fp32_precision) == ("ieee", "ieee")
        assert (conv.fp32_precision, matmul.fp32_precision) == ("ieee", "tf32")
    finally:
        conv.fp32_precision, matmul.fp32_precision = before


def test_mps_gets_neither_channels_last_nor_uneven_adaptive_pooling():
    mps, maps = torch.device("mps"), torch.rand(2, 3, 4, 9)
    assert memory_format(mps) == torch.contiguous_format
    with portable_pooling(mps):
        pooled = functional.adaptive_avg_pool2d(maps.requires_grad_(), (7, 7))
    assert "Pool" not in pooled.grad_fn.name()
    np.testing.assert_allclose(pooled.detach(), functional.adaptive_avg_pool2d(maps.detach(), (7, 7)), atol=1e-6)
