"""A model with all that a gradient step needs and changes."""

import copy
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cnncli.config.schema import Train
from cnncli.nn.backbones import Backbone
from cnncli.nn.device import autocast, is_out_of_memory
from cnncli.nn.folding import FoldedNorms
from cnncli.nn.objective import Objective
from cnncli.support.progress import log
from cnncli.training.batches import Batch
from cnncli.training.distributed import ProcessGroup
from cnncli.training.optimizers import load_optimizer_state, make_optimizers, optimizer_state
from cnncli.training.schedule import Position

_NORM_MOMENTUM = 0.1
_SECONDS_TO_REPAY_COMPILING = 300

View = Callable[[nn.Sequential], nn.Module]


class Learner:
    def __init__(
        self,
        model: nn.Sequential,
        settings: Train,
        objective: Objective,
        team: ProcessGroup,
        view: View = lambda model: model,
    ) -> None:
        """`view` gives the part of the model that batches enter: less than all of it, if they are cached features."""
        self.model, self.settings, self.objective, self.team, self.view = model, settings, objective, team, view
        self.optimizers = make_optimizers(model, settings)
        self.network = team.parallel(view(model), has_idle_weights=isinstance(model[1], Backbone))
        self.folded: FoldedNorms | None = None
        self.compiled: Callable[[Tensor], Tensor] | None = None
        self.may_compile = settings.compile == "always" or (
            settings.compile == "auto" and team.device.type == "cuda" and team.size == 1
        )
        self.average = copy.deepcopy(model).requires_grad_(False) if settings.ema else None
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=settings.precision == "fp16")
        self.sums = torch.zeros(2, device=team.device)  # loss and hits, which stay on the device until asked for

    @property
    def kept(self) -> nn.Sequential:
        """The weights that are scored and saved."""
        return self.model if self.average is None else self.average

    def fold_norms(self, image: Tensor) -> None:
        """Speed up a backbone's norms. By now every process has the leader's weights, so all decide alike."""
        if self.team.device.type == "cpu" and not self.may_compile:  # a GPU would lose by the extra small operations
            self.folded = FoldedNorms(self.model[1], self.model[0](image))

    def compile_if_repaid(self, step: int, seconds_left: float) -> None:
        # The first steps change the norms' momentum, and each change would compile again.
        is_repaid = self.settings.compile == "always" or seconds_left > _SECONDS_TO_REPAY_COMPILING
        if self.may_compile and is_repaid and step > 1 / _NORM_MOMENTUM:
            log.info("Compiling the model, which takes about a minute.")
            torch.compiler.reset()  # earlier trials or folds would count against its limit on recompiling
            self.compiled, self.may_compile = torch.compile(self.network, dynamic=False), False

    def step(self, batch: Batch, rate: float, position: Position) -> None:
        self._prepare(rate, position.step)
        while not self._backward(batch, position):
            if len(batch.inputs) < 4 * position.passes or self.team.size > 1:
                raise torch.OutOfMemoryError
            position.passes *= 2
            self.model.zero_grad()
            torch.cuda.empty_cache()
            log.warning(f"The GPU ran out of memory, so each step is now taken in {position.passes} passes.")
        if self.settings.clip:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self._update_average(position.step)

    def logits(self, batches: Iterable[Tensor]) -> Tensor:
        """The kept weights' logits for every process's batches, in order, on the CPU."""
        network = self.view(self.kept.eval())
        self.team.align_buffers(network)
        with torch.no_grad(), autocast(self.team.device, self.settings.precision):
            own = [network(inputs).float() for inputs in batches]
        return torch.cat([part for parts in self.team.gather([part.cpu() for part in own]) for part in parts])

    def state(self) -> dict[str, Tensor]:
        parts = {"model": self.model.state_dict(), "optimizer": optimizer_state(self.optimizers, self.model)}
        parts["average"] = {} if self.average is None else self.average.state_dict()
        parts["scaler"] = {key: torch.tensor(value) for key, value in self.scaler.state_dict().items()}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def load(self, state: dict[str, Tensor]) -> None:
        """Take up what a checkpoint holds beside the model's own weights."""
        load_optimizer_state(self.optimizers, self.model, part_of(state, "optimizer"))
        if self.average is not None and (average := part_of(state, "average")):
            self.average.load_state_dict(average)
        if scaler := part_of(state, "scaler"):
            self.scaler.load_state_dict({key: value.item() for key, value in scaler.items()})

    def _prepare(self, rate: float, step: int) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["share"]
        if not self.model.training or step <= 1 / _NORM_MOMENTUM:
            self.model.train()
            for module in self.model.modules():
                if isinstance(module, Backbone):
                    module.eval()  # its norms keep the statistics that the head was fitted on
                elif isinstance(module, _BatchNorm):
                    module.momentum = max(_NORM_MOMENTUM, 1 / step)  # so that a short run's statistics are whole

    def _backward(self, batch: Batch, position: Position) -> bool:
        """Gather the gradient. False if the device's memory ran out."""
        _seed_dropout(self.team, self.settings.seed, position.step)
        passes = max(1, min(position.passes, len(batch.inputs) // 2 if self._has_norm else len(batch.inputs)))
        sums = torch.zeros_like(self.sums)
        parts = zip(batch.inputs.tensor_split(passes), batch.targets.tensor_split(passes), strict=True)
        try:
            for number, (inputs, targets) in enumerate(parts, 1):
                with nullcontext() if number == passes else self.team.without_sync(self.network):
                    with autocast(self.team.device, self.settings.precision), self.folded or nullcontext():
                        logits = (self.compiled or self.network)(inputs)
                    loss = self.objective.loss(logits, targets) * len(inputs)
                    # Processes average their gradients, and their shares may differ in size.
                    self.scaler.scale(loss * (self.team.size / batch.size)).backward()
                sums += torch.stack([loss.detach(), self.objective.hits(logits.detach(), targets)])
        except Exception as error:
            if is_out_of_memory(error):
                return False
            if self.compiled is None or self.team.size > 1:
                raise
            # It needs Triton or a C++ compiler, and fails in many ways without them.
            log.warning(f"Compiling failed, so training goes on without it: {str(error).strip()[:200]}")
            self.compiled = None
            self.model.zero_grad()
            return self._backward(batch, position)
        self.sums += sums
        return True

    @cached_property
    def _has_norm(self) -> bool:
        own_layers = (layer for layer in self.model if not isinstance(layer, Backbone))
        return any(isinstance(module, _BatchNorm) for layer in own_layers for module in layer.modules())

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        if self.average is None or not self.settings.ema:
            return
        pairs = zip(self.average.state_dict().values(), self.model.state_dict().values(), strict=True)
        averages, weights = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
        # Early on the average is short, or it would still hold the random first weights.
        torch._foreach_lerp_(averages, weights, 1 - min(self.settings.ema, step / (step + 9)))


def part_of(state: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{part}."): tensor for name, tensor in state.items() if name.startswith(f"{part}.")}


def _seed_dropout(team: ProcessGroup, seed: int, step: int) -> None:
    number = int(np.random.SeedSequence([seed, step, team.rank]).generate_state(1)[0])
    seeders = {"cuda": torch.cuda.manual_seed, "mps": torch.mps.manual_seed}
    seeders.get(team.device.type, torch.default_generator.manual_seed)(number)
