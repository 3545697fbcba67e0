"""The labels and lengths of CTC and of alignment."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from losshead import _preference
from losshead._errors import invalid
from losshead._operator import as_tensor

InputKind = Literal["log_probs", "logits", "scores"]
Lengths = Tensor | Sequence[int] | int


def as_integers(tensor: Tensor, input: Tensor) -> Tensor:
    """In a type and a place that the library reads."""
    if tensor.dtype is not torch.int64 and tensor.dtype is not torch.int32:
        tensor = tensor.long()
    if not tensor.is_cpu:
        return tensor if tensor.device == input.device else tensor.to(input.device)
    # A compiled graph may be captured, and then nothing may be on the host.
    if torch.compiler.is_compiling() and _preference.current_ctc_backend() != "cudnn":
        return tensor.to(input.device, non_blocking=True)
    return tensor


def as_lengths(name: str, lengths: Lengths, input: Tensor) -> Tensor | tuple[int, ...]:
    """Those on the host are copied, since callers may reuse them before backward."""
    if not isinstance(lengths, Tensor):
        lengths = tuple(lengths) if isinstance(lengths, Iterable) else (lengths,)
        if not torch.compiler.is_compiling():
            return lengths
        lengths = as_tensor(lengths)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype is torch.bool:
        raise invalid(name, f"type {lengths.dtype}", "integers")
    lengths = lengths if lengths.dim() == 1 else lengths.reshape(-1)
    return as_integers(lengths.clone() if lengths.is_cpu else lengths, input)
