"""Adaptive average pooling for back ends that lack it."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class UnevenPoolingAsProducts(TorchFunctionMode):
    """Neither ONNX nor MPS pools to a size that does not divide the input's, as VGG does below 224 px."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is not functional.adaptive_avg_pool2d or np.prod(arguments[1]) == 1:
            return function(*arguments, **(options or {}))
        maps, averages = arguments[0], []
        for given, wanted in zip(map(int, maps.shape[2:]), map(int, np.broadcast_to(arguments[1], 2)), strict=True):
            edges, places = np.arange(wanted + 1)[:, None] * given / wanted, np.arange(given)
            covered = (places >= np.floor(edges[:-1])) & (places < np.ceil(edges[1:]))
            weights = covered / covered.sum(axis=1, keepdims=True)
            averages.append(torch.tensor(weights, dtype=maps.dtype).to(maps.device))
        return averages[0] @ maps @ averages[1].T
