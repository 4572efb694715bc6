"""Pretrained networks from timm."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cnncli.config.defaults import PHOTO_SIZE
from cnncli.layers.base import Shape
from cnncli.layers.options import ConfigError
from cnncli.layers.pretrained import POOLINGS, Pooling, Pretrained
from cnncli.layers.stack import LayerPlan
from cnncli.nn import timm_nets
from cnncli.nn.block_pooling import BlockOutput, BlockPool, Standardize
from cnncli.nn.device import portable_pooling
from cnncli.runtime.errors import UserError, suggest
from cnncli.support.progress import log
from cnncli.support.text import counted

_LONGEST_TIMEOUT = 7 * 24 * 3600  # seconds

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
_SHORT_NAMES = {
    "dinov2base": "vit_base_patch14_dinov2",
    "mobilenetv2": "mobilenetv2_100",
    "mobilenetv3": "mobilenet",
    "mobilenetv4": "mobilenetv4_conv_small",
}
_LARGEST_DEFAULT_SIZE = 384
_USUAL_BLOCKS = 6


class Slot(NamedTuple):
    """Where one pooling of one block lies among a pooled backbone's features."""

    block: int
    pooling: Pooling
    columns: range


class Backbone(nn.Module):
    """A timm network without its classifier.

    It gives maps (batch, channels, height, width), or its embedding, or pooled features of some of its blocks.
    """

    def __init__(self, layer: Pretrained, in_shape: Shape, maps: bool, weights: Path | None = None) -> None:
        super().__init__()
        self.net: Any = timm_nets.create(layer.name, in_shape, weights)
        self.maps, self.pools = maps, nn.ModuleDict()
        channels = timm_nets.block_channels(self.net)
        self.depth = len(channels)  # its number of blocks, before any is dropped
        self.has_tokens = timm_nets.has_class_token(self.net)
        self.maps_from_block = (
            maps and timm_nets.has_blocks(self.net) and not timm_nets.ends_in_grid(layer.name, in_shape)
        )
        self.layer = _resolved(layer, self.depth)
        self.tapped: Sequence[int] = self.layer.blocks or (self.depth,)  # type: ignore[assignment]
        if layer.is_pooled:
            self._add_pools(channels)

    def forward(self, images: Tensor) -> Tensor:
        with portable_pooling(images.device):
            if self.pools:
                return self.pooled(self.tap(images))
            if self.maps_from_block:
                images = timm_nets.in_colour(images)
                return self.net.forward_intermediates(images, 1, intermediates_only=True)[0]
            return self.head(self.features(images))

    def head(self, features: Tensor) -> Tensor:
        # `forward_features` alone would lack MobileNet's last convolution, and VGG's dense layers.
        return self.as_maps(features) if self.maps else self.net.forward_head(features, pre_logits=True)

    def features(self, images: Tensor) -> Tensor:
        return self.net.forward_features(timm_nets.in_colour(images))

    def as_maps(self, features: Tensor) -> Tensor:
        return timm_nets.as_maps(self.net, features)

    def tap(self, images: Tensor) -> list[BlockOutput]:
        """What each of the `tapped` blocks makes of these normalised `images`, the shallowest first."""
        net, images, indices = self.net, timm_nets.in_colour(images), [block - 1 for block in self.tapped]
        if self.has_tokens:
            pairs = net.forward_intermediates(
                images, indices, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
            )
            return [BlockOutput(patches, prefix[:, 0], net.patch_embed.grid_size) for patches, prefix in pairs]
        if not timm_nets.has_blocks(net):
            last = net.forward_features(images)
            maps = [self.as_maps(last)]
        elif self._keeps_embedding:
            last, maps = net.forward_intermediates(images, indices)
        else:
            maps = net.forward_intermediates(images, indices, stop_early=True, intermediates_only=True)
        *earlier, final = (BlockOutput(m.flatten(2).transpose(1, 2), None, (m.shape[2], m.shape[3])) for m in maps)
        token = net.forward_head(last, pre_logits=True) if self._keeps_embedding else None
        return [*earlier, final._replace(token=token)]

    def pooled(self, blocks: Sequence[BlockOutput]) -> Tensor:
        """The features that `slots` describes, from the `blocks` that `tap` gives."""
        pairs = reversed(list(zip(self.pools.values(), blocks, strict=True)))
        return torch.cat([part for pool, block in pairs for part in pool(block)], 1)

    @property
    def slots(self) -> list[Slot]:
        """The deepest block comes first."""
        slots, start = [], 0
        for block, pool in reversed(list(self.pools.items())):
            for pooling, width in cast(BlockPool, pool).widths.items():
                slots.append(Slot(int(block), pooling, range(start, start := start + width)))
        return slots

    def summary(self, features: Tensor) -> Tensor:
        """The part of this backbone's `features` that says what an image shows, and heeds the camera least."""
        if not self.pools:
            return features
        block, pooling, columns = self.slots[0]
        scaler = cast(Standardize, self.pools.get_submodule(f"{block}.scalers.{pooling}"))
        return scaler.undo(features[:, : len(columns)])

    @torch.no_grad()
    def fit_pools(self, batches: Iterable[Tensor]) -> None:
        """Set the pooling's statistics from `batches` of normalised training images."""
        for pool, parts in zip(self.pools.values(), zip(*map(self.tap, batches), strict=True), strict=True):
            tokens = [part.token for part in parts if part.token is not None]
            patches = torch.cat([part.patches for part in parts])
            cast(BlockPool, pool).fit(BlockOutput(patches, torch.cat(tokens) if tokens else None, parts[0].grid))

    def blocks(self) -> list[list[nn.Parameter]]:
        """The parameters block by block, from the input to the output."""
        from timm.models import group_parameters

        if not hasattr(self.net, "group_matcher"):
            return [list(child.parameters()) for child in self.net.children() if list(child.parameters())]
        groups = group_parameters(self.net, self.net.group_matcher(coarse=False), return_values=True)
        return [groups[number] for number in sorted(groups)]

    @property
    def _keeps_embedding(self) -> bool:
        return self.tapped[-1] == self.depth and "token" in (self.layer.pooling or ["token"])

    def _add_pools(self, channels: Sequence[int]) -> None:
        for block in self.tapped:
            has_token = self.has_tokens or block == self.depth
            poolings = [
                name for name in POOLINGS if name in (self.layer.pooling or ()) and (name != "token" or has_token)
            ]
            if not poolings:
                problem = f"{self.layer.name} has a token only at its last block, {self.depth}. Add another pooling."
                raise ConfigError(problem, "model", 0, "pretrained", "pooling")
            token_width = channels[block - 1] if self.has_tokens else self.net.head_hidden_size
            self.pools[str(block)] = BlockPool(poolings, channels[block - 1], token_width)
        if timm_nets.has_blocks(self.net) and (self.tapped[-1] < self.depth or not self._keeps_embedding):
            self.net.prune_intermediate_layers([self.tapped[-1] - 1], prune_norm=not self.has_tokens)


def usual_blocks(depth: int) -> tuple[int, ...]:
    """What `blocks: auto` chooses among: evenly spaced ones, without the first, whose maps are large and say little."""
    spaced = {round(depth * step / _USUAL_BLOCKS) for step in range(1, _USUAL_BLOCKS + 1)}
    return tuple(sorted(block for block in spaced if block > 1)) or (1,)


def _resolved(layer: Pretrained, depth: int) -> Pretrained:
    """A pooled `layer` with both options as lists. `auto` becomes all that it chooses among."""
    if not layer.is_pooled:
        return layer
    blocks = usual_blocks(depth) if layer.blocks == "auto" else layer.blocks or (depth,)
    if blocks[-1] > depth:
        raise ConfigError(f"{layer.name} has only {counted(depth, 'block')}.", "model", 0, "pretrained", "blocks")
    pooling = POOLINGS if layer.pooling == "auto" else layer.pooling or ("token", "mean")
    return layer.model_copy(update={"blocks": blocks, "pooling": pooling})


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
    if maps and layer.is_pooled:
        raise ConfigError("needs maps, and a backbone with `blocks` or `pooling` gives a vector.", "model", 1)
    try:
        backbone = timm_nets.without_weights(lambda: Backbone(layer.model_copy(update={"name": name}), in_shape, maps))
    except ConfigError:
        raise
    except (ValueError, AssertionError) as error:
        raise ConfigError(f"{name} cannot take {in_shape[1]}x{in_shape[2]} images: {error}", "data", "size") from None
    patch = getattr(getattr(backbone.net, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and (in_shape[1] % patch[0] or in_shape[2] % patch[1]):
        raise ConfigError(f"must be a multiple of {patch[0]}, or {name} would not see the edges.", "data", "size")
    try:
        with FlopCounterMode(display=False) as counter:
            shape = tuple(backbone(torch.empty(1, *in_shape, device="meta")).shape[1:])
    except timm_nets.SHAPE_ERRORS as error:
        if maps or layer.is_pooled:
            measure(Pretrained(name=name), in_shape, False)  # if that fails too, the size is at fault
            problem = (
                f"{name} gives no feature maps. Write `- pretrained: {layer.name}`, with no layer that takes maps."
            )
            raise ConfigError(problem, "model", 0) from None
        raise ConfigError(
            f"{name} cannot take {in_shape[1]}x{in_shape[2]} images here; its own size is {own_size(layer)}. "
            f"({str(error).splitlines()[0]})",
            "data",
            "size",
        ) from None
    parameters = sum(parameter.numel() for parameter in backbone.parameters())
    return LayerPlan("backbone", backbone.layer, in_shape, shape, parameters, counter.get_total_flops() // 2)


def build(plan: LayerPlan, pretrained: bool) -> Backbone:
    """The planned backbone, with its published weights or with random ones."""
    layer, maps = plan.layer, len(plan.out_shape) == 3
    assert isinstance(layer, Pretrained)
    if not pretrained:
        return Backbone(layer, plan.in_shape, maps)
    file = weights_file(layer)
    try:
        return Backbone(layer, plan.in_shape, maps, file)
    except Exception as error:  # safetensors, pickle and torch each have their own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"{file} does not hold weights for {layer.name}: {reason}") from error


def weights_file(layer: Pretrained) -> Path:
    """The local file, else the hub's cached copy (for which no network is touched), else a download."""
    if layer.weights:
        if not Path(layer.weights).is_file():
            raise ConfigError(f"{layer.weights} does not exist.", "model", 0, "pretrained", "weights")
        return Path(layer.weights)
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    name, repository, url = timm_name(layer.name), settings_of(layer).hf_hub_id, settings_of(layer).url
    if not repository:
        source = f"Download them from {url}, and name that file" if url else "Name a file"
        raise ConfigError(f"the hub has no weights for {name}. {source} in `weights`.", "model", 0)
    if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        return Path(cached)
    log.info(f"Downloading {name} (licence: {settings_of(layer).license or 'see its page'}) from huggingface.co.")
    # People write "never time out" as a huge number, on which the hub's HTTP library overflows.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT)
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except errors.GatedRepoError as error:
        raise UserError(
            f"The owners of {name} grant its weights on request. Accept their terms at "
            f"https://huggingface.co/{repository}, then sign in with `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client raises its own errors, and those of its HTTP library
        is_absent = isinstance(error, errors.RepositoryNotFoundError | errors.EntryNotFoundError)
        if is_absent and not isinstance(error, errors.LocalEntryNotFoundError):  # that one means no network
            raise UserError(
                f"huggingface.co answers, but has no model.safetensors in {repository}. "
                f"Choose another backbone, or write `- pretrained: {{name: {layer.name}, weights: FILE}}`."
            ) from error
        raise UserError(
            f"The weights of {name} are not on this machine, and the download failed ({type(error).__name__}). "
            "You can:\n"
            "  - connect to the network once; they are then kept for offline use;\n"
            f"  - copy model.safetensors from https://huggingface.co/{repository} and write\n"
            f"    `- pretrained: {{name: {layer.name}, weights: FILE}}`;\n"
            "  - train without a backbone: `cnn init DATA --scratch`."
        ) from error
