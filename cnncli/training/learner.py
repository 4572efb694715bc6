"""One gradient step, and all that it keeps between steps: optimizers, the weights' average, the loss scale."""

import copy
import math
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cnncli.nn.backbones import Backbone
from cnncli.nn.device import as_images, autocast, is_out_of_memory
from cnncli.nn.fusing import FusedBatchNorms
from cnncli.nn.network import Network
from cnncli.support.progress import log
from cnncli.training.batches import Batch, BatchLoader
from cnncli.training.checkpoint import StateDict
from cnncli.training.distributed import ProcessGroup
from cnncli.training.optimizers import load_optimizer_state, make_optimizers, optimizer_state
from cnncli.training.plan import RunPlan

_BATCHNORM_MOMENTUM = 0.1
_SECONDS_TO_REPAY_COMPILING = 300
WORK_TO_REPAY_NUMBA = 3e11  # forward multiply-adds in a run, which are about ten seconds of training on a laptop
_BUDGET_TO_REPAY_NUMBA = 60  # seconds


class Learner:
    """Takes the gradient steps. The `Trainer` decides when, and at what learning rate."""

    def __init__(self, plan: RunPlan, network: Network, loader: BatchLoader) -> None:
        self.plan, self.settings, self.network, self.group = plan, plan.config.train, network, loader.group
        device, self.cut = self.group.device, loader.features.cut if loader.features else None
        self.loss, self.optimizers = plan.loss.to(device), make_optimizers(network, plan)
        self.is_sparse = _repays_sparse_backward(plan, network, len(loader.dataset.rows["train"]))
        self.forward = self.group.parallel(self._entry(network), has_idle_weights=network.has_backbone)
        self.compiled: Callable[[Tensor], Tensor] | None = None
        self.may_compile = self.settings.compile == "always" or (
            self.settings.compile == "auto" and device.type == "cuda" and self.group.size == 1
        )
        # Made only now, when every process has the main one's weights.
        self.average = copy.deepcopy(network).requires_grad_(False) if self.settings.ema else None
        self.fused_norms: AbstractContextManager[Any] = nullcontext()
        # On a GPU the extra small operations would cost more than they save.
        if network.has_backbone and not self.cut and device.type == "cpu" and not self.may_compile:
            image = as_images(loader.dataset.images.take(loader.dataset.rows["train"][:1]))
            self.fused_norms = FusedBatchNorms(network.backbone, network.normalize(image))
        self.scaler = torch.amp.GradScaler(device.type, enabled=plan.precision == "fp16")
        self.sums = torch.zeros(
            2, device=device
        )  # loss and right answers; reading them makes the host wait for the device
        own_layers = (layer for layer in network.children() if not isinstance(layer, Backbone))
        self.batchnorms = [m for layer in own_layers for m in layer.modules() if isinstance(m, _BatchNorm)]

    @property
    def kept(self) -> Network:
        """The network that is scored and saved: the moving average under `train.ema`, else the trained one."""
        return self.network if self.average is None else self.average

    def compile_if_worthwhile(self, step: int, seconds_left: float) -> None:
        # The first steps change BatchNorm's momentum, and each change would compile again.
        is_repaid = self.settings.compile == "always" or seconds_left > _SECONDS_TO_REPAY_COMPILING
        if self.may_compile and is_repaid and step > 1 / _BATCHNORM_MOMENTUM:
            log.info("Compiling the model, which takes about a minute.")
            torch.compiler.reset()  # earlier trials or folds would count against its limit on recompiling
            self.may_compile = False
            # Called at the next step, where any failure, to compile or to run, falls back on the plain network.
            compile_once = cache(lambda: torch.compile(self.forward, dynamic=False))
            self.compiled = lambda inputs: compile_once()(inputs)

    def step(self, batch: Batch, lr: float, number: int, micro_batches: int) -> bool:
        """Take the run's step of this `number`. False, with nothing changed, if the device's memory ran out."""
        self._set_training_mode(number)
        if not self._backward(batch, number, micro_batches):
            self.network.zero_grad()
            torch.cuda.empty_cache()
            return False
        if self.settings.clip:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip)
        for optimizer in self.optimizers:
            for parameters in optimizer.param_groups:
                parameters["lr"] = lr * parameters["lr_multiplier"]
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self._update_average(number)
        return True

    def take_sums(self) -> list[float]:
        """This process's summed loss and hits since the last call."""
        sums = self.sums.tolist()
        self.sums.zero_()
        return sums

    def logits(self, batches: Iterable[Tensor]) -> Tensor:
        """The kept weights' logits for every process's batches, in order, on the CPU."""
        forward = self._entry(self.kept.eval())
        self.group.align_buffers(forward)
        with torch.no_grad(), autocast(self.group.device, self.plan.precision):
            own = [forward(inputs).float() for inputs in batches]
        return torch.cat([part for parts in self.group.gather([part.cpu() for part in own]) for part in parts])

    def state_dict(self) -> StateDict:
        return {
            "optimizer": optimizer_state(self.optimizers, self.network),
            "average": {} if self.average is None else self.average.state_dict(),
            "scaler": {key: torch.tensor(value) for key, value in self.scaler.state_dict().items()},
        }

    def load_state_dict(self, tensors: StateDict) -> None:
        """Parts may be missing: a run that had only its head fitted, or had another precision, never made them."""
        load_optimizer_state(self.optimizers, self.network, tensors.get("optimizer", {}))
        if self.average is not None and "average" in tensors:
            self.average.load_state_dict(tensors["average"])
        if "scaler" in tensors:
            self.scaler.load_state_dict({key: value.item() for key, value in tensors["scaler"].items()})

    def _entry(self, network: Network) -> nn.Module:
        """The module to call on a batch: the network, its sparse stand-in, or the part after the cached features."""
        if self.is_sparse:
            with suppress(ImportError):  # Numba has no build for some systems
                from cnncli.nn.sparse import accelerated

                return accelerated(network.sequential(), is_bf16=self.plan.precision == "bf16")
        return self.cut.after(network) if self.cut else network

    def _set_training_mode(self, step: int) -> None:
        if not self.network.training or step <= 1 / _BATCHNORM_MOMENTUM:
            self.network.train()
            if self.network.has_backbone:
                self.network.backbone.eval()  # its BatchNorm layers keep the statistics that the head was fitted on
            for norm in self.batchnorms:  # at first a plain mean, so that the initial 0 and 1 do not linger
                norm.momentum = max(_BATCHNORM_MOMENTUM, 1 / step)

    def _backward(self, batch: Batch, step: int, micro_batches: int) -> bool:
        """Accumulate the batch's gradient. False if the device's memory ran out."""
        _seed_dropout(self.group, self.settings.seed, step)
        count = max(1, min(micro_batches, len(batch.inputs) // (2 if self.batchnorms else 1)))  # BatchNorm needs two
        sums = torch.zeros_like(self.sums)
        parts = zip(batch.inputs.tensor_split(count), batch.targets.tensor_split(count), strict=True)
        try:
            for number, (inputs, targets) in enumerate(parts, 1):
                with nullcontext() if number == count else self.group.without_sync(self.forward):
                    with autocast(self.group.device, self.plan.precision), self.fused_norms:
                        logits = (self.compiled or self.forward)(inputs)
                    # When distilling, the teacher's answers follow the labels as further columns.
                    labels, softened = targets.tensor_split([len(self.loss.task.classes)], dim=1)
                    loss = self.loss(logits, labels)  # what is reported, so that it compares with the validation loss
                    objective = self.loss.distilled(loss, logits, softened) if softened.numel() else loss
                    # Processes average their gradients, and their shares of the batch may differ in size.
                    self.scaler.scale(objective * len(inputs) * (self.group.size / batch.size)).backward()
                sums += torch.stack([loss.detach() * len(inputs), self.loss.hits(logits.detach(), labels)])
        except Exception as error:
            if is_out_of_memory(error):
                return False
            if self.compiled is None or self.group.size > 1:
                raise
            # It needs Triton or a C++ compiler, and fails in many ways without them.
            log.warning(f"Compiling failed, so training goes on without it: {str(error).strip()[:200]}")
            self.compiled = None
            self.network.zero_grad()
            return self._backward(batch, step, micro_batches)
        self.sums += sums
        return True

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        if self.average is None or not self.settings.ema:
            return
        pairs = zip(self.average.state_dict().values(), self.network.state_dict().values(), strict=True)
        averages, weights = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
        # Early on the average is short, or it would still hold the random first weights.
        torch._foreach_lerp_(averages, weights, 1 - min(self.settings.ema, step / (step + 9)))


def _repays_sparse_backward(plan: RunPlan, network: Network, images: int) -> bool:
    """By a fixed rule, so that runs repeat. A short run should not wait for Numba to load or compile."""
    train, work = plan.config.train, plan.epochs * images * sum(layer.multiply_adds for layer in network.layers)
    suits = (
        sys.platform != "darwin"  # the kernels are untried there
        and network.device.type == "cpu"
        and not network.has_backbone
        and plan.precision != "fp16"
        and train.compile != "always"
    )
    return suits and work >= WORK_TO_REPAY_NUMBA and (train.time or math.inf) >= _BUDGET_TO_REPAY_NUMBA


def _seed_dropout(group: ProcessGroup, seed: int, step: int) -> None:
    number = int(np.random.SeedSequence([seed, step, group.rank]).generate_state(1)[0])
    seeders = {"cuda": torch.cuda.manual_seed, "mps": torch.mps.manual_seed}
    seeders.get(group.device.type, torch.default_generator.manual_seed)(number)
