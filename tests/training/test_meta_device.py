"""Training steps on torch's meta device, which stands in for a GPU.

Its tensors have shapes and no values, so reading one on the host raises. `OneDevice` adds CUDA's rule that the tensors
of an operation lie on one device. This cannot show that a GPU's kernels exist or are right: scripts/gpu_check.py does.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import get_args

import pytest
import torch
from helpers import BACKBONE, STACK, config, picture
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cnncli.config.loading import load_config
from cnncli.config.schema import Augment, Train
from cnncli.data.dataset import prepare
from cnncli.data.manifest import Manifest, Sample
from cnncli.layers.base import LAYERS, ActivationName
from cnncli.layers.modules import Normalize
from cnncli.nn import losses, transforms
from cnncli.nn.device import to_device
from cnncli.nn.network import Network, plan_layers
from cnncli.training import batches
from cnncli.training.distributed import ProcessGroup
from cnncli.training.learner import Learner
from cnncli.training.muon import Muon
from cnncli.training.plan import plan_run, preprocessing_for

META, CPU = torch.device("meta"), torch.device("cpu")

EVERY_LAYER = [
    {"whiten": {"kernel": 2}},
    *(
        {"conv": {"filters": 4, "padding": "same", "padding_mode": mode}}
        for mode in ("reflect", "replicate", "circular")
    ),
    {"depthwise": {"padding": "same"}},
    {"repeat": {"times": 2, "layers": [{"residual": [{"conv": {"filters": 8, "padding": "same"}}]}]}},
    {"branches": [[{"conv": {"filters": 2, "kernel": 1}}], [{"pool": {"size": 3, "stride": 1, "padding": "same"}}]]},
    {"squeeze_excite": 2},
    "layernorm",
    "batchnorm",
    *({"activation": name} for name in get_args(ActivationName)),
    *({"pool": {"type": kind, "size": 2, "stride": 1, "padding": "same"}} for kind in ("max", "avg", "sum")),
    {"dropout": 0.1},
    "global_pool",
    {"dense": 4},
    "output",
]
EVERY_AUGMENTATION = dict.fromkeys(Augment.model_fields, 0.05) | {"flip": "both", "fill": "reflect"}


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        is_left_behind = any(tensor.is_cpu and tensor.ndim for tensor in tensors)  # CUDA takes scalars from the host
        if (
            is_left_behind
            and any(tensor.is_meta for tensor in tensors)
            and operation is not torch.ops.aten.copy_.default
        ):
            raise RuntimeError(f"{operation} got a tensor that was left on the CPU")
        return operation(*arguments, **(options or {}))


@pytest.fixture(autouse=True)
def meta_as_a_gpu(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it does not know this device


def take_steps(model=STACK, augment=None, multi_label=False, size=12, **train):
    """Two steps, since optimizers make their state in the first. From the cache to the weights' average."""
    settings = load_config(config("nowhere", model, augment, {"size": size, "val": 0}, batch_size=4, **train))
    labels = [("a",), ("b",), ("a", "c") if multi_label else ("c",)]
    samples = [Sample(str(n), labels[n % 3], image=picture(n, n)) for n in range(8)]
    dataset = prepare(Manifest(samples, multi_label), settings.data, preprocessing_for(settings), 0)
    with torch.device(META):
        network = to_device(Network(plan_layers(settings.model, settings.input_shape, dataset.task)), META)
    plan = plan_run(settings, network, dataset, ProcessGroup(CPU))
    loader = batches.BatchLoader(dataset, plan, ProcessGroup(META))
    learner = Learner(plan, network, loader)
    with OneDevice():
        for number, batch in enumerate(loader.training(loader.epoch(0), 0, 0), 1):
            assert batch.inputs.is_meta
            assert learner.step(batch, 0.01, number, settings.train.accumulate)
    assert number == 2
    assert all(optimizer.state for optimizer in learner.optimizers)
    return network


def choices(key):
    return get_args(Train.model_fields[key].annotation)


def test_every_layer_stays_on_the_device():
    def keys(layers):
        return {key for key in LAYERS if f"'{key}'" in str(layers)}

    backbone = [{"pretrained": BACKBONE}, "flatten"]
    assert set(LAYERS) - keys(EVERY_LAYER) - keys(backbone) == {"module"}  # which runs the user's own code
    take_steps(EVERY_LAYER)
    take_steps(backbone, size=32, finetune="partial")


@pytest.mark.parametrize("augment", [EVERY_AUGMENTATION, {"flip": "both", "mixup": 1}, {"shift": 0.2, "cutmix": 1}])
def test_every_augmentation_stays_on_the_device(augment):
    take_steps(augment=augment)


def test_pixels_that_are_kept_on_the_device_are_taken_there(monkeypatch):
    monkeypatch.setattr(batches, "DEVICES_WITH_OWN_MEMORY", ("meta",))
    take_steps()


@pytest.mark.parametrize("optimizer", choices("optimizer"))
def test_every_optimizer_stays_on_the_device(optimizer):
    take_steps(optimizer=optimizer, clip=1, ema=0.9, accumulate=2, fixed_norm=optimizer == "muon")


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("loss", choices("loss"))
def test_every_loss_stays_on_the_device(loss, multi_label):
    take_steps(multi_label=multi_label, loss=loss, balance="weights", label_smoothing=0.1)


def forgetful_normalize(self, images):
    return images - torch.tensor([0.5, 0.5, 0.5]).view(3, 1, 1)


def step_that_reads_a_norm(self, step=Muon.step):
    if self.param_groups[0]["params"][0].grad.norm() > 0:
        step(self)


def hits_on_the_host(self, logits, targets):
    return torch.tensor((logits.cpu().argmax(1) == targets.cpu().argmax(1)).sum())


@pytest.mark.parametrize(
    ("owner", "name", "mistake", "complaint"),
    [
        (Normalize, "forward", forgetful_normalize, "left on the CPU"),
        (transforms, "each", lambda values, _: values.view(-1, 1, 1, 1), "left on the CPU"),
        (transforms, "sent", lambda tensor, _: tensor, "left on the CPU"),
        (batches, "sent", lambda tensor, _: tensor, "left on the CPU"),
        (losses.Loss, "to", lambda self, _: replace(self), "left on the CPU"),
        (Muon, "step", step_that_reads_a_norm, "meta tensor"),
        (losses.CrossEntropy, "hits", hits_on_the_host, "meta tensor"),
    ],
    ids=["a constant", "amounts", "a matrix", "targets", "class weights", "a branch on a value", "a copy to the host"],
)
def test_a_planted_mistake_is_caught(owner, name, mistake, complaint, monkeypatch):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(RuntimeError, match=complaint):
        take_steps(augment=EVERY_AUGMENTATION, optimizer="muon", balance="weights")
