"""Choosing a device and a precision, and moving pixels there."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from cnncli.runtime.errors import UserError
from cnncli.support import machine
from cnncli.support.progress import log

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str = "auto") -> torch.device:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    has_cuda = name in ("cpu", "mps") or torch.cuda.is_available()
    unusable = ""
    if not has_cuda and (gpu := machine.nvidia_gpu()):
        unusable = (
            f"This machine has a GPU ({gpu}), but the installed torch {torch.__version__} cannot use it. "
            "Install a CUDA build that suits its driver: https://pytorch.org/get-started/locally/"
        )
    if name == "auto":
        if unusable:
            log.warning(unusable)
        name = "cuda" if has_cuda else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(unusable or f"There is no {name}: torch sees {torch.cuda.device_count()} CUDA devices.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("There is no mps device: it needs macOS on Apple silicon.")
    return device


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
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def tune_for_training(device: torch.device) -> None:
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
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()  # or what an earlier trial has released would count as used
    return torch.cuda.mem_get_info(device)[0]


def to_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Channels-last, which is faster on CPUs and CUDA. MPS has had faults in its backward pass."""
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    return module.to(device).to(memory_format=layout)  # type: ignore[call-overload]


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on a device. An ordinary copy to CUDA would wait for all the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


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
    return pixels.float().permute(0, 3, 1, 2) / 255


def as_pixels(images: Tensor) -> np.ndarray:
    return (images * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
