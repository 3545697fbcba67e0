"""Cross-entropy, alone and behind a linear layer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from losshead import _native
from losshead._errors import invalid, require_tensors
from losshead._head import Head
from losshead._loss import Loss, math_dtype
from losshead._operator import refuse_gradients

_ENTROPY = Loss(
    "cross_entropy",
    "Tensor target, Tensor? weight, SymInt ignore_index, float label_smoothing, float z_loss, float? softcap",
    lambda shape: (math.prod(shape[:-1]),),
    _native.cross_entropy_loss,
)
_HEAD = Head(_ENTROPY)


def _apply(
    loss: Callable[..., Tensor], rows: Tensor, reduction: str, target: Tensor, weight: Tensor | None, *options: Any
) -> Tensor:
    """`rows` has its classes or features last."""
    if target.dtype is not torch.int64:
        if target.is_floating_point():
            raise invalid("target", f"type {target.dtype}", "class indices: probabilities are not supported")
        target = target.long() if target.dtype is torch.uint8 else target
    if weight is not None:
        require_tensors(weight=weight)
        refuse_gradients("class weights get none", weight=weight)
        weight = weight.to(math_dtype(rows))
    shape = rows.shape[:-1]
    if target.shape != shape and (shape or target.shape != (1,)):
        raise invalid("target", f"shape {list(target.shape)}", f"shape {list(shape)}")
    if len(shape) > 2:
        rows, target = rows.flatten(1, -2), target.flatten(1)
    losses = loss(rows, reduction, target, weight, *options)
    return losses.view(shape) if reduction == "none" and len(shape) != 1 else losses


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Cross-entropy from logits, as `torch.nn.functional.cross_entropy` takes it for class indices.

    Args:
        input: `[classes]`, `[rows, classes]` or `[rows, classes, ...]`, with any strides.
        target: Of that shape without the classes.
        weight: What each class counts for.
        size_average: With `reduce`, torch's deprecated way to give the reduction.
        ignore_index: A label whose rows cost nothing.
        reduce: See `size_average`.
        reduction: "none", "sum", or "mean", which divides by the sum of the labels' weights.
        label_smoothing: The share of each label that is spread over all the classes.
        z_loss: Adds this times the square of each row's `logsumexp`, and times its label's weight.
        softcap: Each logit first becomes `softcap * tanh(logit / softcap)`.

    Returns:
        The loss, in float64 for a float64 input and otherwise in float32.
    """
    require_tensors(input=input, target=target)
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    rows = input if input.ndim <= 2 else input.movedim(1, -1)
    return _apply(_ENTROPY, rows, reduction, target, weight, ignore_index, label_smoothing, z_loss, softcap)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of the logits `linear(input, linear_weight, linear_bias)`, which never exist whole.

    Ignored rows are not projected. To find them, a large call on a GPU waits to read the targets.

    Args:
        input: `[..., hidden]`, with any strides.
        linear_weight: `[classes, hidden]`.
        target: Of the input's shape without its last dimension.
        linear_bias: `[classes]`.
        weight: What each class counts for.
        reduction: "none", "sum" or "mean". With "none", backward projects again.
        ignore_index: A label whose rows cost nothing. None means -100.
        label_smoothing: As for `cross_entropy`.
        options: torch's way to size chunks. It is not used: `prefer(workspace_limit=...)` sizes ours.
        z_loss: As for `cross_entropy`.
        softcap: As for `cross_entropy`.
    """
    require_tensors(input=input, target=target)
    settings = -100 if ignore_index is None else ignore_index, label_smoothing, z_loss, softcap
    return _apply(partial(_HEAD.apply, linear_weight, linear_bias), input, reduction, target, weight, *settings)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `losshead.cross_entropy`, with its two further options."""

    def __init__(self, *arguments: Any, z_loss: float = 0.0, softcap: float | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.z_loss, self.softcap = z_loss, softcap

    def options(self) -> dict[str, Any]:
        """The keywords that the function gets."""
        names = "weight", "reduction", "ignore_index", "label_smoothing", "z_loss", "softcap"
        return {name: getattr(self, name) for name in names}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of a batch."""
        return cross_entropy(input, target, **self.options())


class LinearCrossEntropyLoss(CrossEntropyLoss):
    """A linear layer, `linear`, and cross-entropy on its output. `options` are those of `linear_cross_entropy`."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of a batch of features."""
        return linear_cross_entropy(input, self.linear.weight, target, linear_bias=self.linear.bias, **self.options())
