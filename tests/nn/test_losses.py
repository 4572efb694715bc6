import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from cnncli.nn.losses import loss_for
from cnncli.runtime.task import MultiLabel, SingleLabel

LOGITS = 2 * torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
CLASSES = list("abc")


def test_focal_loss_for_several_labels_is_torchvisions():
    targets, loss = np.random.default_rng(0).integers(0, 2, (20, 3)), loss_for(MultiLabel(CLASSES), focal=True)
    expected = sigmoid_focal_loss(LOGITS, torch.tensor(targets).float(), alpha=-1, gamma=2, reduction="mean")
    torch.testing.assert_close(loss(LOGITS, loss.soft_targets(targets)), expected)


def test_focal_loss_for_one_label_scales_each_cross_entropy():
    targets, loss = np.arange(20) % 3, loss_for(SingleLabel(CLASSES), focal=True)
    plain = functional.cross_entropy(LOGITS, torch.tensor(targets), reduction="none")
    torch.testing.assert_close(loss(LOGITS, loss.soft_targets(targets)), ((1 - (-plain).exp()) ** 2 * plain).mean())


@pytest.mark.parametrize("focal", [False, True])
def test_an_uncertain_label_gives_no_gradient_even_when_blended(focal):
    task, logits = MultiLabel(CLASSES), LOGITS[:2].clone().requires_grad_()
    loss = loss_for(task, 0.1, focal)
    targets = loss.soft_targets(np.array([task.encode(["a"], uncertain=["b"]), task.encode(["b"])]))
    loss(logits, torch.stack([targets[0], targets.mean(0)])).backward()
    assert (logits.grad != 0).tolist() == [[True, False, True]] * 2
