"""Reroutes torch's own losses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from losshead._change import Change
from losshead._cross_entropy import cross_entropy
from losshead._ctc import ctc_loss
from losshead._margin import multilabel_margin_loss
from losshead._operator import is_transforming

# In the order of torch's numbers for them.
_REDUCTIONS = "none", "mean", "sum"
_OLDEST_GPU = 7, 5
# With more classes than this that are not neighbours in memory, torch's cross-entropy is the faster.
_MOST_STRIDED_CLASSES = 256
# `torch.nn.functional` looks these up at every call.
_PLACES = (torch, "ctc_loss"), (torch._C._nn, "multilabel_margin_loss"), (torch._C._nn, "cross_entropy_loss")


def _routes() -> list[Callable[..., Tensor]]:
    return [getattr(module, name) for module, name in _PLACES]


def _reroute(functions: Sequence[Callable[..., Tensor]]) -> None:
    for (module, name), function in zip(_PLACES, functions, strict=True):
        setattr(module, name, function)


_torch_ctc_loss, _torch_margin_loss, _torch_cross_entropy = _routes()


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


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    # Wrappers such as DTensor, and `torch.func` with its higher derivatives, have rules only for torch's.
    is_ours = (
        _is_served(input)
        and not hasattr(input, "__tensor_flatten__")
        and not is_transforming()
        and input.is_floating_point()
        and isinstance(target, Tensor)
        and not target.is_floating_point()
        and not input.is_nested
        and input.numel() > 0
        and (input.dim() == 1 or input.stride(1) == 1 or input.shape[1] <= _MOST_STRIDED_CLASSES)
        and 0 <= label_smoothing <= 1
        and torch.autograd.forward_ad._current_level < 0
    )
    if is_ours:
        return cross_entropy(input, target, weight, None, ignore_index, None, _REDUCTIONS[reduction], label_smoothing)
    return _torch_cross_entropy(input, target, weight, reduction, ignore_index, label_smoothing)


def patch() -> Change:
    """Makes torch's CTC, multilabel margin and cross-entropy ours, until `undo()` or the end of a `with` block.

    It covers their functions and modules, also where they were imported by name beforehand. Tensors on
    a device that losshead does not serve stay with torch, as does cross-entropy with probabilities for targets.
    """
    before = _routes()
    _reroute([_ctc_loss, _margin_loss, _cross_entropy])
    return Change(lambda: _reroute(before))
