"""Pretrained networks from timm."""

import logging
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cnncli.config.defaults import PHOTO_SIZE
from cnncli.layers.base import Shape
from cnncli.layers.kinds import Pretrained
from cnncli.layers.options import ConfigError
from cnncli.layers.stack import LayerPlan
from cnncli.runtime.errors import UserError, suggest
from cnncli.support.progress import log

# Weights are named in full, so that a new timm release does not change what a config trains.
EVERYDAY_NAMES = {
    "convnext": "convnext_tiny.fb_in22k_ft_in1k",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "inception": "inception_v3.tv_in1k",
    "mobilenet": "mobilenetv3_large_100.ra_in1k",
    "resnet": "resnet50.a1_in1k",
    "vgg": "vgg16.tv_in1k",
    "xception": "legacy_xception.tf_in1k",
}
_SHORT_NAMES = {"mobilenetv2": "mobilenetv2_100", "mobilenetv3": "mobilenet", "mobilenetv4": "mobilenetv4_conv_small"}
_LARGEST_DEFAULT_SIZE = 384


class Backbone(nn.Module):
    """A timm network without its classifier, giving maps (batch, channels, height, width) or its embedding."""

    def __init__(self, name: str, in_shape: Shape, maps: bool, weights: Path | None = None) -> None:
        super().__init__()
        import timm

        options: dict[str, Any] = {"num_classes": 0}
        if timm.get_pretrained_cfg(name).fixed_input_size:  # type: ignore[union-attr]
            options["img_size"] = in_shape[1:]
        if weights:
            options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights), "custom_load": False}}
        logging.getLogger("timm").setLevel(logging.ERROR)
        self.net: Any = timm.create_model(name, **options)
        self.maps = maps

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def head(self, features: Tensor) -> Tensor:
        # `forward_features` alone would lack MobileNet's last convolution, and VGG's dense layers.
        return self.as_maps(features) if self.maps else self.net.forward_head(features, pre_logits=True)

    def features(self, images: Tensor) -> Tensor:
        return self.net.forward_features(images.expand(-1, 3, -1, -1) if images.shape[1] == 1 else images)

    def as_maps(self, features: Tensor) -> Tensor:
        if features.ndim == 3:  # a transformer's tokens
            patches = features[:, getattr(self.net, "num_prefix_tokens", 0) :]
            return patches.transpose(1, 2).reshape(-1, features.shape[2], *self.net.patch_embed.grid_size)
        return features.permute(0, 3, 1, 2) if getattr(self.net, "output_fmt", "NCHW") == "NHWC" else features

    def blocks(self) -> list[list[nn.Parameter]]:
        """The parameters block by block, from the input to the output."""
        from timm.models import group_parameters

        if not hasattr(self.net, "group_matcher"):
            return [list(child.parameters()) for child in self.net.children() if list(child.parameters())]
        groups = group_parameters(self.net, self.net.group_matcher(coarse=False), return_values=True)
        return [groups[number] for number in sorted(groups)]


@cache
def timm_name(written: str) -> str:
    """The full name, weights included, for an everyday name or any of timm's."""
    import timm

    def squeezed(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower().removeprefix("timm/"))

    known = {squeezed(name): name for name in (*timm.list_models(pretrained=True), *timm.list_pretrained())}
    known |= {squeezed(name): name for name in timm.list_models()} | EVERYDAY_NAMES
    name = known.get(squeezed(_SHORT_NAMES.get(squeezed(written), written)))
    if name is None:
        advice = suggest(written, [*EVERYDAY_NAMES, *known.values()])
        advice = advice if advice.startswith("Did") else suggest(written, EVERYDAY_NAMES) + " Or any timm name."
        raise ConfigError(f"unknown backbone {written!r}. {advice}", "model", 0)
    settings = timm.get_pretrained_cfg(name)
    return f"{name.partition('.')[0]}.{settings.tag}" if settings and settings.tag else name


def settings_of(layer: Pretrained) -> Any:
    """timm's record of how the weights were trained: mean, std, input size, interpolation and licence."""
    import timm

    return timm.get_pretrained_cfg(timm_name(layer.name))


def own_size(layer: Pretrained) -> int:
    side = settings_of(layer).input_size[1]
    return side if side <= _LARGEST_DEFAULT_SIZE else PHOTO_SIZE


@cache
def measure(layer: Pretrained, in_shape: Shape, maps: bool) -> LayerPlan:
    """A backbone's output shape and cost, found without allocating weights."""
    name = timm_name(layer.name)
    try:
        with torch.device("meta"):
            backbone = Backbone(name, in_shape, maps).eval()
    except (RuntimeError, NotImplementedError):  # a few architectures compute real values as they are built
        backbone = Backbone(name, in_shape, maps).eval().to("meta")
    except (ValueError, AssertionError) as error:
        raise ConfigError(f"{name} cannot take {in_shape[1]}x{in_shape[2]} images: {error}", "data", "size") from None
    patch = getattr(getattr(backbone.net, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and (in_shape[1] % patch[0] or in_shape[2] % patch[1]):
        raise ConfigError(f"must be a multiple of {patch[0]}, or {name} would not see the edges.", "data", "size")
    try:
        with FlopCounterMode(display=False) as counter:
            shape = tuple(backbone(torch.empty(1, *in_shape, device="meta")).shape[1:])
    except (RuntimeError, ValueError, AssertionError, AttributeError) as error:
        raise ConfigError(
            f"{name} cannot take {in_shape[1]}x{in_shape[2]} images here; its own size is {own_size(layer)}. "
            f"({str(error).splitlines()[0]})",
            "data",
            "size",
        ) from None
    parameters = sum(parameter.numel() for parameter in backbone.parameters())
    resolved = Pretrained(name=name, weights=layer.weights)
    return LayerPlan("backbone", resolved, in_shape, shape, parameters, counter.get_total_flops() // 2)


def build(plan: LayerPlan, pretrained: bool) -> Backbone:
    """The planned backbone, with its published weights or with random ones."""
    layer, maps = plan.layer, len(plan.out_shape) == 3
    assert isinstance(layer, Pretrained)
    if not pretrained:
        return Backbone(layer.name, plan.in_shape, maps)
    file = weights_file(layer)
    try:
        return Backbone(layer.name, plan.in_shape, maps, file)
    except Exception as error:  # safetensors, pickle and torch each have their own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"{file} does not hold weights for {layer.name}: {reason}") from error


def weights_file(layer: Pretrained) -> Path:
    """The local file, else the hub's cached copy (for which no network is touched), else a download."""
    if layer.weights:
        if not Path(layer.weights).is_file():
            raise ConfigError(f"{layer.weights} does not exist.", "model", 0, "pretrained", "weights")
        return Path(layer.weights)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name, repository = timm_name(layer.name), settings_of(layer).hf_hub_id
    if not repository:
        raise ConfigError(f"the hub has no weights for {name}. Name a file in `weights`.", "model", 0)
    if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        return Path(cached)
    log.info(f"Downloading {name} (licence: {settings_of(layer).license or 'see its page'}) from huggingface.co.")
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's client raises its own errors, and those of its HTTP library
        raise UserError(
            f"The weights of {name} are not on this machine, and the download failed ({type(error).__name__}). "
            "You can:\n"
            "  - connect to the network once; they are then kept for offline use;\n"
            f"  - copy model.safetensors from https://huggingface.co/{repository} and write\n"
            f"    `- pretrained: {{name: {layer.name}, weights: FILE}}`;\n"
            "  - train without a backbone: `cnn init DATA --scratch`."
        ) from error
