"""Which weights train, at what share of the rate, and under which optimizer."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cnncli.config.schema import Train
from cnncli.nn.backbones import Backbone
from cnncli.training.muon import Muon

_FIRST_BLOCK_SHARE = 0.1


def rate_shares(model: nn.Sequential, finetune: str | None) -> dict[Tensor, float]:
    """Each weight's share of the learning rate. A backbone's falls towards its input, and is 0 where frozen."""
    shares: dict[Tensor, float] = dict.fromkeys(model.parameters(), 1.0)
    if isinstance(backbone := model[1], Backbone):
        blocks = backbone.blocks()
        trained = {"frozen": 0, "full": len(blocks)}.get(str(finetune), max(1, round(len(blocks) / 4)))
        for depth, block in enumerate(reversed(blocks)):
            share = _FIRST_BLOCK_SHARE ** (depth / max(1, len(blocks) - 1)) if depth < trained else 0.0
            shares |= dict.fromkeys(block, share)
    return shares


def make_optimizers(model: nn.Sequential, settings: Train) -> list[Optimizer]:
    """Freezes what does not train. Each group has a `share`, by which the schedule's rate is multiplied."""
    for_muon = {id(weight) for weight in model[:-1].parameters() if weight.ndim > 1 and weight.shape[0] > 1}
    grouped = defaultdict(list)
    for weight, share in rate_shares(model, settings.finetune).items():
        weight.requires_grad_(share > 0)
        if share:
            is_muon = settings.optimizer == "muon" and id(weight) in for_muon
            grouped[is_muon, share, settings.weight_decay if weight.ndim > 1 else 0.0].append(weight)
    groups: dict[bool, list[dict[str, Any]]] = defaultdict(list)
    for (is_muon, share, decay), weights in grouped.items():
        groups[is_muon].append({"params": weights, "share": share, "weight_decay": decay})
    momentum = settings.momentum or 0.0
    if settings.optimizer == "sgd":
        # Not fused: under fp16, a skipped first step would leave its momentum uninitialised.
        return [torch.optim.SGD(groups[False], momentum=momentum, nesterov=momentum > 0, foreach=True)]
    adam = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    optimizers: list[Optimizer] = [adam(groups[False], betas=(momentum, 0.999), fused=True)]
    if groups[True]:
        dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        optimizers.append(Muon(groups[True], momentum, dtype, settings.fixed_norm))
    return optimizers


def optimizer_state(optimizers: list[Optimizer], model: nn.Module) -> dict[str, Tensor]:
    """Tensors named `weight/key`, so that a checkpoint does not depend on how weights are grouped."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    states = (item for optimizer in optimizers for item in optimizer.state.items())
    return {f"{names[w]}/{key}": value for w, state in states for key, value in state.items() if value is not None}


def load_optimizer_state(optimizers: list[Optimizer], model: nn.Module, saved: dict[str, Tensor]) -> None:
    owners = {w: optimizer for optimizer in optimizers for group in optimizer.param_groups for w in group["params"]}
    for name, value in saved.items():
        weight_name, _, key = name.partition("/")
        weight = model.get_parameter(weight_name)
        # Fused kernels walk memory in order, so the state must be laid out as its weight is.
        restored = value.to(weight.device) if key == "step" else torch.empty_like(weight).copy_(value)
        owners[weight].state[weight][key] = restored
