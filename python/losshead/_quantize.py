"""From wider floats to FP8."""

from typing import Literal

import torch
from torch import Tensor

from losshead import _native
from losshead._errors import require_tensors
from losshead._operator import Operator, refuse_gradients


def _allocate(input: Tensor, dtype: torch.dtype, scaling: str) -> tuple[Tensor, Tensor]:
    scales = input.new_empty(input.shape[:-1] if scaling == "row" else (), dtype=torch.float32)
    return torch.empty_like(input, dtype=dtype), scales


def _fill(outputs: tuple[Tensor, Tensor], input: Tensor, dtype: torch.dtype, scaling: str) -> None:
    _native.quantize(outputs, input, scaling)


_QUANTIZE = Operator("quantize(Tensor input, ScalarType dtype, str scaling) -> (Tensor, Tensor)", _allocate, _fill)


def quantize(
    input: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, *, scaling: Literal["tensor", "row"] = "tensor"
) -> tuple[Tensor, Tensor]:
    """Returns FP8 elements and float32 scales, such that `elements.float() * scales` is near the input.

    Args:
        input: float16, bfloat16 or float32.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scaling: One scale in all, or one for each row, `[..., rows, 1]`.
    """
    require_tensors(input=input)
    refuse_gradients("`quantize` is for inference", input=input)
    if input.dim() > 3:
        elements, scales = _QUANTIZE(input.flatten(0, -3), dtype, scaling)
        elements, scales = elements.reshape(input.shape), scales.reshape(input.shape[:-1] if scales.dim() else ())
    else:
        elements, scales = _QUANTIZE(input, dtype, scaling)
    return elements, scales.unsqueeze(-1) if scaling == "row" else scales
