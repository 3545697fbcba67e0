"""What cross-entropy has that the other losses lack."""

import losshead
import pytest
import torch
import torch.nn.functional as F
from batches import Batch, assert_matches, each_reduction, entropy


@each_reduction
@pytest.mark.parametrize("shape", [(5,), (4, 5), (4, 5, 3), (2, 5, 3, 4)])
def test_every_option_with_extra_dimensions(device, reduction, shape):
    def theirs(input, target, weight, *, z_loss, softcap, **options):
        capped = softcap * (input / softcap).tanh()
        penalties = z_loss * capped.logsumexp(min(1, input.dim() - 1)).square() * weight[target] * (target != 2)
        divisor = (weight[target] * (target != 2)).sum() if reduction == "mean" else 1
        loss = F.cross_entropy(capped, target, weight.double(), **options)
        return loss + (penalties if reduction == "none" else penalties.sum() / divisor)

    input = (3 * torch.randn(shape, device=device)).requires_grad_()
    target = (
        torch.randint(5, shape[:1] + shape[2:], device=device) if len(shape) > 1 else torch.tensor(1, device=device)
    )
    batch = Batch(losshead.cross_entropy, theirs, input, (target, torch.rand(5, device=device)))
    options = dict(reduction=reduction, ignore_index=2, label_smoothing=0.2, z_loss=0.05, softcap=4.0)
    assert_matches(batch, batch.loss(**options), **options)


def test_what_is_not_supported_is_refused_and_left_to_torch_by_the_patch(device):
    batch = entropy(device)
    probabilities = batch.input.detach().softmax(1)
    with pytest.raises(losshead.InputError, match="probabilities are not supported"):
        losshead.cross_entropy(batch.input, probabilities)
    with pytest.raises(losshead.InputError, match="`weight`: got a tensor that requires a gradient"):
        batch.loss(weight=batch.input[0])
    with pytest.raises(losshead.InputError, match=r"`weight`: got shape \[2\]"):
        batch.loss(weight=probabilities[0, :2])
    expected = (
        F.cross_entropy(batch.input, probabilities),
        torch.func.hessian(F.cross_entropy)(batch.input, *batch.labels),
    )
    with losshead.patch():
        found = (
            F.cross_entropy(batch.input, probabilities),
            torch.func.hessian(F.cross_entropy)(batch.input, *batch.labels),
        )
    assert all(map(torch.equal, found, expected))
