"""Multilabel margin loss."""

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from losshead import _native
from losshead._errors import require_tensors
from losshead._loss import Loss

_MARGIN = Loss("multilabel_margin_loss", "Tensor target", lambda shape: shape[:-1], _native.multilabel_margin_loss)


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    *,
    size_average: bool | None = None,
    reduce: bool | None = None,
) -> Tensor:
    """Multilabel margin loss, as `torch.nn.functional.multilabel_margin_loss` takes it.

    Args:
        input: `[rows, classes]` or `[classes]`, with any strides.
        target: Each row's classes, up to the first -1. It may be narrower than the input.
        reduction: "none", "sum" or "mean".
        size_average: With `reduce`, torch's deprecated way to give the reduction.
        reduce: See `size_average`.

    Returns:
        The loss, in float64 for a float64 input and otherwise in float32.
    """
    require_tensors(input=input, target=target)
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    return _MARGIN(input if input.ndim else input[None], reduction, target if target.ndim else target[None])


class MultiLabelMarginLoss(torch.nn.MultiLabelMarginLoss):
    """`torch.nn.MultiLabelMarginLoss` on `losshead.multilabel_margin_loss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of a batch."""
        return multilabel_margin_loss(input, target, self.reduction)
