"""CTC loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from losshead import _native, _preference
from losshead._errors import require_tensors
from losshead._head import Head
from losshead._labels import InputKind, Lengths, as_integers, as_lengths
from losshead._loss import Call, Loss
from losshead._preference import Preference


def _run(call: Call, preference: Preference, arguments: tuple[Any, ...]) -> None:
    _native.ctc_loss(call, preference, _preference.current_ctc_backend(), arguments)


_CTC = Loss(
    "ctc_loss",
    "Tensor targets, Tensor input_lengths, Tensor target_lengths, SymInt blank, bool zero_infinity, str input_kind",
    lambda shape: shape[1:2],
    _run,
)
_HEAD = Head(_CTC)


def _apply(
    loss: Callable[..., Tensor],
    input: Tensor,
    reduction: str,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *options: Any,
) -> Tensor:
    lengths = as_lengths("input_lengths", input_lengths, input), as_lengths("target_lengths", target_lengths, input)
    if input.dim() == 2:
        return loss(input.unsqueeze(1), reduction, as_integers(targets, input), *lengths, *options).squeeze(0)
    return loss(input, reduction, as_integers(targets, input), *lengths, *options)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    input_kind: InputKind = "log_probs",
) -> Tensor:
    """Connectionist temporal classification loss, as `torch.nn.functional.ctc_loss` takes it.

    Args:
        log_probs: `[frames, batch, classes]` or `[frames, classes]`, with any strides.
        targets: `[batch, width]`, or one target after another. On the CPU or beside the input, as lengths may be.
        input_lengths: The frames that each sample uses.
        target_lengths: The labels that each sample has.
        blank: The blank's class.
        reduction: "none", "sum", or "mean", which first divides each loss by its target length.
        zero_infinity: Makes a sample that has no path cost 0.
        input_kind: "logits" applies log-softmax first, at no cost. "scores" need not be normalised.

    Returns:
        The loss, in float64 for a float64 input and otherwise in float32.
    """
    require_tensors(log_probs=log_probs, targets=targets)
    labels = targets, input_lengths, target_lengths
    return _apply(_CTC, log_probs, reduction, *labels, blank, bool(zero_infinity), input_kind)


def linear_ctc_loss(
    input: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    linear_bias: Tensor | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`ctc_loss` of the logits `linear(input, linear_weight, linear_bias)`, which never exist whole.

    Args:
        input: `[frames, batch, hidden]` or `[frames, hidden]`, with any strides.
        linear_weight: `[classes, hidden]`.
        targets: As for `ctc_loss`.
        input_lengths: The frames that each sample uses. If they are on a GPU, a large call waits to read them.
        target_lengths: The labels that each sample has.
        linear_bias: `[classes]`.
        blank: The blank's class.
        reduction: "none", "sum" or "mean". With "none", backward projects again.
        zero_infinity: Makes a sample that has no path cost 0.
    """
    require_tensors(input=input, targets=targets)
    labels, head = (targets, input_lengths, target_lengths), partial(_HEAD.apply, linear_weight, linear_bias)
    return _apply(head, input, reduction, *labels, blank, bool(zero_infinity), "logits")


class CTCLoss(torch.nn.CTCLoss):
    """`torch.nn.CTCLoss` on `losshead.ctc_loss`."""

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        input_kind: InputKind = "log_probs",
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.input_kind = input_kind

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
        """The loss of a batch."""
        options = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options, input_kind=self.input_kind)


class LinearCTCLoss(torch.nn.Module):
    """A linear layer, `linear`, and CTC loss on its output, as `losshead.linear_ctc_loss`."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = True,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(self, input: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
        """The loss of a batch of features."""
        return linear_ctc_loss(
            input,
            self.linear.weight,
            targets,
            input_lengths,
            target_lengths,
            linear_bias=self.linear.bias,
            blank=self.blank,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
        )
