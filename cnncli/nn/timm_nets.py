"""The ways in which timm's architectures differ from each other."""

import logging
from collections.abc import Callable
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cnncli.layers.base import Shape

SHAPE_ERRORS = (RuntimeError, ValueError, AssertionError, AttributeError, TypeError)  # for images that do not fit

_Module = TypeVar("_Module", bound=nn.Module)


def create(name: str, in_shape: Shape, weights: Path | None = None) -> Any:
    """The network called `name` without its classifier, for images of `in_shape`, with random or these `weights`."""
    import timm

    options: dict[str, Any] = {"num_classes": 0}
    if timm.get_pretrained_cfg(name).fixed_input_size:  # type: ignore[union-attr]
        options["img_size"] = in_shape[1:]
    if weights:
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights), "custom_load": False}}
    logging.getLogger("timm").setLevel(logging.ERROR)
    return timm.create_model(name, **options)


def has_blocks(net: Any) -> bool:
    """Whether timm can give this network's inner blocks. If not, it counts as one block."""
    return hasattr(net, "prune_intermediate_layers") and hasattr(net, "feature_info")


def block_channels(net: Any) -> list[int]:
    """The width of each of `net`'s blocks: a transformer's layers, or a CNN's stages."""
    return [block["num_chs"] for block in net.feature_info] if has_blocks(net) else [net.num_features]


def has_class_token(net: Any) -> bool:
    """Whether every block of `net` gives a class token beside its patches."""
    gives_tokens = has_blocks(net) and "return_prefix_tokens" in signature(net.forward_intermediates).parameters
    return (
        gives_tokens
        and getattr(net, "cls_token", None) is not None
        and hasattr(getattr(net, "patch_embed", None), "grid_size")
    )


def in_colour(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1) if images.shape[1] == 1 else images


def as_maps(net: Any, features: Tensor) -> Tensor:
    """`net`'s last `features` as (batch, channels, height, width)."""
    if features.ndim == 3:  # a transformer's tokens
        patches = features[:, getattr(net, "num_prefix_tokens", 0) :]
        return patches.transpose(1, 2).unflatten(2, tuple(net.patch_embed.grid_size))
    return features.permute(0, 3, 1, 2) if getattr(net, "output_fmt", "NCHW") == "NHWC" else features


def without_weights(make: Callable[[], _Module]) -> _Module:
    """The module that `make` builds, on the meta device, where it has shapes but takes no memory."""
    try:
        with torch.device("meta"):
            return make().eval()
    except (RuntimeError, NotImplementedError):  # a few architectures compute real values as they are built
        return make().eval().to("meta")


@cache
def ends_in_grid(name: str, in_shape: Shape) -> bool:
    """Whether the last layer's output can be laid out as maps. Some transformers merge or drop their patches."""
    net = without_weights(lambda: create(name, in_shape))
    try:
        maps = as_maps(net, net.forward_features(torch.empty(1, 3, *in_shape[1:], device="meta")))
    except SHAPE_ERRORS:
        return False
    return maps.ndim == 4
