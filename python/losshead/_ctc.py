"""CTC loss."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from losshead import _native, _preference
from losshead._errors import invalid, require_tensors
from losshead._loss import Call, Loss

InputKind = Literal["log_probs", "logits", "scores"]
Lengths = Tensor | Sequence[int] | int


def _run(call: Call, arguments: tuple[Any, ...]) -> None:
    _native.ctc_loss(call, _preference.current(), _preference.current_ctc_backend(), arguments)


_CTC = Loss(
    "ctc_loss",
    "Tensor targets, Tensor input_lengths, Tensor target_lengths, SymInt blank, bool zero_infinity, str input_kind",
    slice(1, 2),
    _run,
)


def _integers(tensor: Tensor, input: Tensor) -> Tensor:
    """In a type and a place that the library reads."""
    if tensor.dtype is not torch.int64 and tensor.dtype is not torch.int32:
        tensor = tensor.long()
    return tensor if tensor.is_cpu or tensor.device == input.device else tensor.to(input.device)


def _lengths(name: str, lengths: Lengths, input: Tensor) -> Tensor | tuple[int, ...]:
    if isinstance(lengths, Tensor):
        if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype is torch.bool:
            raise invalid(name, f"type {lengths.dtype}", "integers")
        return _integers(lengths if lengths.dim() == 1 else lengths.reshape(-1), input)
    return tuple(lengths) if isinstance(lengths, Iterable) else (lengths,)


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
    is_batched = log_probs.dim() != 2
    loss = _CTC(
        log_probs if is_batched else log_probs.unsqueeze(1),
        reduction,
        _integers(targets, log_probs),
        _lengths("input_lengths", input_lengths, log_probs),
        _lengths("target_lengths", target_lengths, log_probs),
        blank,
        bool(zero_infinity),
        input_kind,
    )
    return loss if is_batched else loss.squeeze(0)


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
