"""Creating a user's module and trying it out. What goes wrong in their code becomes a mistake in the config."""

import copy
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cnncli.layers.base import Shape, shape_text
from cnncli.layers.options import ConfigError

_TRIAL_BATCH = 2


@dataclass(frozen=True)
class Trial:
    outputs: Tensor  # for a batch of random inputs
    parameters: int
    multiply_adds: int  # for one input


def imported(name: str, arguments: Mapping[str, Any], folder: str) -> nn.Module:
    """What `name`, written file:Class and looked for in `folder` first, returns for these keyword `arguments`."""
    file, _, attribute = name.partition(":")
    package = file.partition(".")[0]
    importlib.invalidate_caches()  # the file may be newer than Python's listing of its folder
    local, loaded = PathFinder.find_spec(package, [folder]), sys.modules.get(package)
    if local and local.origin and loaded and getattr(loaded, "__file__", None) != local.origin:
        raise ConfigError(f"Python has already imported another {package!r}. Rename {local.origin}.")
    sys.path.insert(0, folder)
    try:
        with _as_mistake(f"cannot import {name} from {folder} or the installed packages"):
            create = getattr(importlib.import_module(file), attribute)
        with _as_mistake(f"cannot create {name} with the `args` given"):
            module = create(**copy.deepcopy(arguments))
    finally:
        sys.path.remove(folder)
    if not isinstance(module, nn.Module):
        raise ConfigError(f"{name} gives a {type(module).__name__}, and not a torch.nn.Module.")
    return module


def copied(module: nn.Module) -> nn.Module:
    """A copy of `module` on the CPU, so that training leaves the caller's object as it is."""
    with _as_mistake(f"cannot copy the {type(module).__name__}"):
        return copy.deepcopy(module).cpu().train()


def with_weights(module: nn.Module, in_shape: Shape) -> nn.Module:
    """`module`, once any lazy layers in it have sized their weights for inputs of `in_shape`."""
    if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
        with torch.no_grad():
            module.eval()(torch.zeros(_TRIAL_BATCH, *in_shape))
        module.train()
    return module


def trial(create: Callable[[], nn.Module], name: str, in_shape: Shape) -> Trial:
    """Run a module from `create`, which messages call `name`, on inputs of `in_shape`. It uses up no random numbers."""
    with torch.random.fork_rng([]):
        module = create()
        with _as_mistake(f"{name} cannot take its input of {shape_text(in_shape)}"):
            module = with_weights(module, in_shape).eval()
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                outputs = module(torch.randn(_TRIAL_BATCH, *in_shape))
    if not (isinstance(outputs, Tensor) and outputs.ndim in (2, 4) and len(outputs) == _TRIAL_BATCH):
        found = f"the shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise ConfigError(
            f"{name} must return one tensor, shaped (batch, channels, height, width) or (batch, features). "
            f"For a batch of {_TRIAL_BATCH} it returns {found}."
        )
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return Trial(outputs, parameters, counter.get_total_flops() // (2 * _TRIAL_BATCH))


@contextmanager
def _as_mistake(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        raise ConfigError(f"{what}: {type(error).__name__}: {error}") from error
