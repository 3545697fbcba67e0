"""A batch for each loss, beside torch's own function for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import losshead
import pytest
import torch
import torch.nn.functional as F


@dataclass
class Batch:
    ours: Callable
    theirs: Callable
    input: torch.Tensor
    labels: tuple

    def loss(self, input=None, **options):
        return self.ours(self.input if input is None else input, *self.labels, **options)

    def with_input(self, input):
        return replace(self, input=input.detach().requires_grad_())

    def expected(self, upstream=None, **options):
        """Loss and gradient from torch, in float64 on the CPU."""
        input = self.input.detach().cpu().double().requires_grad_()
        labels = [it.cpu() if isinstance(it, torch.Tensor) else it for it in self.labels]
        loss = self.theirs(input, *labels, **options)
        upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
        return loss.detach(), torch.autograd.grad(loss, input, upstream)[0]


def ctc(device, dtype=torch.float32, frames=20, batch=3, classes=7, width=5):
    input = torch.randn(frames, batch, classes).log_softmax(2).to(device, dtype).requires_grad_()
    targets = torch.randint(1, classes, (batch, width))
    lengths = torch.randint(2 * width, frames + 1, (batch,)), torch.randint(1, width + 1, (batch,))
    return Batch(losshead.ctc_loss, F.ctc_loss, input, tuple(it.to(device) for it in (targets, *lengths)))


def margin(device, dtype=torch.float32, batch=3, classes=9):
    input = torch.randn(batch, classes).to(device, dtype).requires_grad_()
    target = torch.rand(batch, classes).argsort(1)
    target[:, 3:] = -1
    return Batch(losshead.multilabel_margin_loss, F.multilabel_margin_loss, input, (target.to(device),))


def entropy(device, dtype=torch.float32, batch=3, classes=9):
    input = torch.randn(batch, classes).to(device, dtype).requires_grad_()
    target = torch.randint(classes, (batch,))
    target[2:3] = -100
    return Batch(losshead.cross_entropy, F.cross_entropy, input, (target.to(device),))


each_loss = pytest.mark.parametrize("make", [ctc, margin, entropy])
each_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


def assert_near(found, expected, bound=1e-5):
    torch.testing.assert_close(found.detach().cpu().double(), expected.detach().cpu().double(), rtol=bound, atol=bound)


def assert_matches(batch, loss, bound=1e-5, **options):
    """The loss, and its gradient under a random upstream one."""
    upstream = torch.randn_like(loss)
    expected_loss, expected_gradient = batch.expected(upstream, **options)
    assert_near(loss, expected_loss, min(bound, 1e-5))
    assert_near(torch.autograd.grad(loss, batch.input, upstream)[0], expected_gradient, bound)
