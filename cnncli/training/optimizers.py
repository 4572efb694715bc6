"""Which weights train, at what learning rate, and under which optimizer."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cnncli.nn.device import has_fused_adam
from cnncli.nn.network import Network
from cnncli.training.muon import Muon
from cnncli.training.plan import RunPlan

_FIRST_BLOCK_MULTIPLIER = 0.1


def lr_multipliers(network: Network, finetune: str) -> dict[Tensor, float]:
    """For each weight. A backbone's multipliers fall towards its input, and are 0 where it is frozen."""
    multipliers: dict[Tensor, float] = dict.fromkeys(network.parameters(), 1.0)
    blocks = network.backbone.blocks() if network.has_backbone else []
    trained = {"frozen": 0, "full": len(blocks)}.get(finetune, max(1, round(len(blocks) / 4)))
    for depth, block in enumerate(reversed(blocks)):
        multiplier = _FIRST_BLOCK_MULTIPLIER ** (depth / max(1, len(blocks) - 1)) if depth < trained else 0.0
        multipliers |= dict.fromkeys(block, multiplier)
    return multipliers


def make_optimizers(network: Network, plan: RunPlan) -> list[Optimizer]:
    """Freezes what does not train. Each parameter group has an `lr_multiplier` for the schedule's learning rate."""
    settings, momentum = plan.config.train, plan.momentum
    for_muon = {id(weight) for weight in network.embedder.parameters() if weight.ndim > 1 and weight.shape[0] > 1}
    grouped = defaultdict(list)
    for weight, multiplier in lr_multipliers(network, plan.finetune).items():
        if weight.requires_grad_(
            weight.requires_grad and multiplier > 0
        ).requires_grad:  # a user's module may freeze some
            is_muon = settings.optimizer == "muon" and id(weight) in for_muon
            grouped[is_muon, multiplier, plan.weight_decay if weight.ndim > 1 else 0.0].append(weight)
    groups: dict[bool, list[dict[str, Any]]] = defaultdict(list)
    for (is_muon, multiplier, decay), weights in grouped.items():
        groups[is_muon].append({"params": weights, "lr_multiplier": multiplier, "weight_decay": decay})
    if settings.optimizer == "sgd":
        # Not fused: under fp16, a skipped first step would leave its momentum uninitialised.
        return [torch.optim.SGD(groups[False], momentum=momentum, nesterov=momentum > 0, foreach=True)]
    if settings.optimizer == "rmsprop":
        return [torch.optim.RMSprop(groups[False], alpha=momentum, eps=1e-7, foreach=True)]  # Keras's form of it
    adam = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    optimizers: list[Optimizer] = [adam(groups[False], betas=(momentum, 0.999), fused=has_fused_adam(network.device))]
    if groups[True]:
        dtype = torch.bfloat16 if plan.precision == "bf16" else torch.float32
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
