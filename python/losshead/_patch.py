"""Reroutes torch's own losses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from losshead._change import Change
from losshead._ctc import ctc_loss
from losshead._margin import multilabel_margin_loss

# In the order of torch's numbers for them.
_REDUCTIONS = "none", "mean", "sum"
_OLDEST_GPU = 7, 5
_torch_ctc_loss: Callable[..., Tensor] = torch.ctc_loss
_torch_margin_loss: Callable[..., Tensor] = torch._C._nn.multilabel_margin_loss


def _is_served(input: Tensor) -> bool:
    if not isinstance(input, Tensor) or not input.is_cuda:
        return isinstance(input, Tensor) and input.is_cpu
    return torch.version.hip is None and torch.cuda.get_device_capability(input.device) >= _OLDEST_GPU


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    arguments = log_probs, targets, input_lengths, target_lengths, blank
    if _is_served(log_probs):
        return ctc_loss(*arguments, _REDUCTIONS[reduction], zero_infinity)
    return _torch_ctc_loss(*arguments, reduction, zero_infinity)


def _margin_loss(input: Tensor, target: Tensor, reduction: int = 1, **keywords: Any) -> Any:
    if _is_served(input) and not keywords:
        return multilabel_margin_loss(input, target, _REDUCTIONS[reduction])
    return _torch_margin_loss(input, target, reduction, **keywords)


def patch() -> Change:
    """Makes torch's CTC and multilabel margin losses ours, until `undo()` or the end of a `with` block.

    It covers their functions and modules, also where they were imported by name beforehand.
    Tensors on a device that losshead does not serve stay with torch.
    """
    # `torch.nn.functional` looks these two up at every call.
    before = torch.ctc_loss, torch._C._nn.multilabel_margin_loss
    _route(_ctc_loss, _margin_loss)
    return Change(lambda: _route(*before))


def _route(ctc: Any, margin: Any) -> None:
    torch.ctc_loss, torch._C._nn.multilabel_margin_loss = ctc, margin
