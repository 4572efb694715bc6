"""Choosing a device and a precision, and moving pixels there."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cnncli.nn.pooling import UnevenPoolingAsProducts
from cnncli.runtime.errors import UserError
from cnncli.runtime.parallel import CORES
from cnncli.support import machine
from cnncli.support.progress import log

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIAL_TOLERANCE = 0.01  # a faulty kernel is far further off, and rounding far less
_ADVICE = "Install a CUDA build that suits the GPU and its driver: https://pytorch.org/get-started/locally/"


def choose_device(name: str = "auto") -> torch.device:
    """A device that has been seen to compute rightly. If a GPU does not, `auto` says why and gives the CPU."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    device = torch.device(_likeliest_device() if name == "auto" else name)
    if not (problem := _problem_with(device)):
        return device
    if name != "auto" or (machine.rank() is not None and torch.cuda.is_available()):  # processes must not differ
        raise UserError(problem)
    log.warning(f"{problem}\nUsing the CPU.")
    return torch.device("cpu")


def _likeliest_device() -> str:
    if torch.cuda.is_available() or machine.nvidia_gpu():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _problem_with(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if device.type == "mps":
        if not torch.backends.mps.is_available():
            return "There is no mps device: it needs macOS on Apple silicon."
        return (failure := trial_failure(device)) and f"Apple's GPU failed a small trial: {failure}"
    index, count = machine.local_rank() if device.index is None else device.index, torch.cuda.device_count()
    if not torch.cuda.is_available() and (gpu := machine.nvidia_gpu()):
        return f"This machine has a GPU ({gpu}), but the installed torch {torch.__version__} cannot use it. {_ADVICE}"
    if index >= count:
        return f"There is no cuda:{index}: torch sees {count} CUDA devices."
    # A GPU that torch lists may still be one that its build has no kernels for, such as a GTX 1080.
    failure = trial_failure(torch.device("cuda", index))
    return failure and f"The GPU cuda:{index} failed a small trial under torch {torch.__version__}: {failure} {_ADVICE}"


def trial_failure(device: torch.device) -> str | None:
    """What goes wrong in a tiny forward and backward pass on this device, compared with the CPU. None if nothing."""
    try:
        pairs = list(zip(_trial(device), _trial(torch.device("cpu")), strict=True))
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".") + "."
    if all((found - wanted).norm() <= _TRIAL_TOLERANCE * wanted.norm() for found, wanted in pairs):
        return None
    return "its results differ from the CPU's."


def _trial(device: torch.device) -> list[Tensor]:
    """Logits and gradients. The numbers come from a generator of their own, which leaves the caller's seed alone."""
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), full_precision(), torch.enable_grad():
        shapes = (4, 3, 8, 8), (8, 3, 3, 3), (8,), (3, 8)
        images, *weights = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
        filters, scale, output = (weight.requires_grad_() for weight in weights)
        maps = functional.batch_norm(functional.conv2d(laid_out(images), filters), None, None, scale, training=True)
        logits = functional.linear(functional.silu(maps).mean((2, 3)), output)
        gradients = torch.autograd.grad(logits.log_softmax(1)[:, 0].sum(), weights)
    return [tensor.detach().cpu() for tensor in (logits, *gradients)]


def choose_precision(name: str, device: torch.device) -> str:
    """16 bits only where the hardware computes in them: emulated, they are slower than 32."""
    if name == "auto":
        return _fastest_precision(device)
    if name != "fp32" and _fastest_precision(device) == "fp32":
        log.warning(f"This device has no fast {name}. train.precision fp32 may be much faster.")
    return name


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        has_tensor_cores = major >= 7 and "GTX" not in torch.cuda.get_device_name(device)
        return "bf16" if major >= 8 else "fp16" if has_tensor_cores else "fp32"
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return "bf16" if device.type == "cpu" and has_bf16() else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES.get(precision), enabled=precision != "fp32")


@contextmanager
def full_precision() -> Iterator[None]:
    """No gradients, and no TF32, in which CUDA would otherwise run 32-bit convolutions."""
    # Not `allow_tf32`, which raises or does nothing once any caller has set one of these.
    backends: Any = torch.backends
    settings = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        with torch.no_grad():
            yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def portable_pooling(device: torch.device) -> AbstractContextManager[Any]:
    """For a backbone's forward pass, whose adaptive pooling the device may lack."""
    return UnevenPoolingAsProducts() if device.type == "mps" else nullcontext()


def has_fused_adam(device: torch.device) -> bool:
    """On MPS, older versions of torch ignore the loss scale in fused Adam, and step on overflowed gradients."""
    return device.type in ("cpu", "cuda")


def tune_for_training(device: torch.device) -> None:
    if torch.get_num_threads() > CORES and "OMP_NUM_THREADS" not in os.environ:  # torch does not see a CPU quota
        torch.set_num_threads(CORES)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # glibc hands large blocks back to the system, so each step would fault its activations in anew.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return machine.memory().available
    torch.cuda.empty_cache()  # or what an earlier trial has released would count as used
    return torch.cuda.mem_get_info(device)[0]


def to_device(module: nn.Module, device: torch.device) -> nn.Module:
    return module.to(device).to(memory_format=memory_format(device))  # type: ignore[call-overload]


def laid_out(images: Tensor) -> Tensor:
    """A batch in the memory layout that `to_device` gives the weights on its device."""
    return images.contiguous(memory_format=memory_format(images.device))


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is faster on CPUs and CUDA. On MPS, older torch gets BatchNorm's gradient wrong in it."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on a device. Only from pinned memory does a copy to CUDA never wait for the work queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def resident_copy(pixels: np.ndarray, device: torch.device) -> Tensor | None:
    """All the pixels in the device's memory, if they leave most of it free."""
    if pixels.nbytes > free_memory(device) / 8:
        return None
    copy = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(pixels), 1024):
        copy[start : start + 1024] = torch.tensor(pixels[start : start + 1024])
    return copy


def as_images(pixels: np.ndarray | Tensor, device: torch.device | None = None) -> Tensor:
    """uint8 (batch, height, width, channels) as a network takes it: (batch, channels, height, width) in 0..1."""
    if isinstance(pixels, np.ndarray):
        pixels = torch.from_numpy(pixels if pixels.flags.writeable else pixels.copy())
    if device is not None:
        pixels = sent(pixels, device)
    images = pixels.float().permute(0, 3, 1, 2) / 255  # which is channels-last already
    return laid_out(images) if images.is_mps else images


def as_pixels(images: Tensor) -> np.ndarray:
    return (images * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
