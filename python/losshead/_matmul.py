"""The fused matrix product."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from losshead import _native, _preference
from losshead._errors import invalid, require_tensors
from losshead._operator import Operator, autocast_dtype, cast, refuse_gradients

_TENSORS = "a", "b", "c", "bias", "scale_a", "scale_b", "scale_out", "amax"


def _allocate(a: Tensor, b: Tensor, c: Tensor | None, dtype: torch.dtype, has_amax: bool, *_: Any) -> list[Tensor]:
    (*of_a, m, _k), (*of_b, _k, n) = a.shape, b.shape
    product = a.new_empty((*(of_a or of_b), m, n), dtype=dtype)
    return [product, a.new_empty((), dtype=torch.float32)] if has_amax else [product]


def _scale(name: str, scales: Tensor | None, factor: Tensor, k_axis: int) -> tuple[str, Tensor] | None:
    """Tells the scaling from the shape. `k_axis` is -1 for A and -2 for B."""
    if scales is None:
        return None
    if scales.numel() == 1:
        return "tensor", scales.squeeze()
    if scales.dim() == 1:
        return "row", scales
    rows, blocks, order = factor.shape[-3 - k_axis], -(-factor.shape[k_axis] // 128), 3 + 2 * k_axis
    kinds = {(-(-rows // 128), blocks): "128x128", (rows, blocks): "1x128", (rows, 1): "row", (1, 1): "row"}
    kind = kinds.get((scales.shape[-3 - k_axis], scales.shape[k_axis]))
    if kind is None:
        raise invalid(
            name, f"shape {list(scales.shape)}", " or ".join(str(list(it[::order])) for it in reversed(kinds))
        )
    return kind, scales.squeeze(k_axis).expand(*scales.shape[:-2], rows) if kind == "row" else scales


def _fill(
    outputs: list[Tensor],
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    dtype: torch.dtype,
    has_amax: bool,
    bias: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    scale_out: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
) -> None:
    preference = _preference.for_products(a.dtype)
    scale_out = None if scale_out is None else scale_out.squeeze()
    scales = _scale("scale_a", scale_a, a, -1), _scale("scale_b", scale_b, b, -2), scale_out
    amax = outputs[1] if has_amax else None
    _native.matmul((outputs[0], amax), preference, (a, b, c, bias), scales, alpha, beta, activation)


_MATMUL = Operator(
    "matmul(Tensor a, Tensor b, Tensor? c, ScalarType dtype, bool has_amax, Tensor? bias, Tensor? scale_a, "
    "Tensor? scale_b, Tensor? scale_out, float alpha, float beta, str? activation) -> Tensor[]",
    _allocate,
    _fill,
)


def _with_one_batch_axis(tensor: Tensor | None, batch: torch.Size, rank: int = 2) -> Any:
    """`rank` dimensions are the operand's own. It copies only if no strides can describe the result."""
    if tensor is None or tensor.dim() <= rank:
        return tensor
    own = tensor.shape[-rank:]
    return tensor.expand(*batch, *own).reshape(math.prod(batch), *own)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Literal["relu", "gelu_tanh"] | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_out: Tensor | None = None,
    amax: Tensor | None = None,
) -> Tensor:
    """`scale_out * activation(alpha * a @ b + beta * c + bias)`, for inference.

    Batch dimensions broadcast as in `torch.matmul`. float32 follows `torch.set_float32_matmul_precision`.

    Args:
        a: `[..., m, k]` or `[k]`.
        b: `[..., k, n]`, with any strides: a linear layer's is `weight.T`.
        bias: `[n]`, or `[..., n]` for one in each batch.
        activation: What is applied after the bias.
        scale_a: For FP8, float32 scales: one, `[m, 1]`, `[m, k / 128]` or `[m / 128, k / 128]`, rounded up.
        scale_b: Likewise one, `[1, n]`, `[k / 128, n]` or `[k / 128, n / 128]`.
        out_dtype: By default that of `a`, or bfloat16 for FP8.
        c: `[..., m, n]`, or what broadcasts to that.
        alpha: The factor of the product.
        beta: The factor of `c`.
        scale_out: One float32 that an FP8 result is multiplied by before it is rounded.
        amax: One float32 that receives the greatest magnitude, before `scale_out` and rounding.
    """
    for name, tensor in zip(_TENSORS, (a, b, c, bias, scale_a, scale_b, scale_out, amax), strict=True):
        if (tensor is not None or name in "ab") and (not isinstance(tensor, Tensor) or tensor.requires_grad):
            require_tensors(**{name: tensor})
            refuse_gradients("`matmul` is for inference", **{name: tensor})
    ranks = a.dim(), b.dim()
    if ranks[0] == 0 or ranks[1] < 2:
        raise invalid("a, b", f"shapes {list(a.shape)} and {list(b.shape)}", "[..., m, k] and [..., k, n]")
    if amax is not None and (amax.numel() != 1 or amax.dtype is not torch.float32):
        raise invalid("amax", f"shape {list(amax.shape)} of {amax.dtype}", "a single float32")
    if (narrow := autocast_dtype(a)) is not None:
        a, b = cast(a, narrow), cast(b, narrow)
    shape = None
    if ranks != (2, 2) or c is not None:
        try:
            batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            shape = *batch, *a.shape[-2:-1], b.shape[-1]
            if c is not None:
                c = c.expand(shape) if a.dim() > 1 else c.expand(shape).unsqueeze(-2)
            a = a if a.dim() > 1 else a[None]
            a, b, c, scale_a, scale_b = (_with_one_batch_axis(it, batch) for it in (a, b, c, scale_a, scale_b))
            bias = _with_one_batch_axis(bias, batch, rank=1)
        except RuntimeError as error:
            raise invalid("operands", error, "shapes that broadcast") from None
    dtype = out_dtype or (torch.bfloat16 if a.dtype.itemsize == 1 else a.dtype)
    outputs: list[Tensor] = _MATMUL(
        a, b, c, dtype, amax is not None, bias, scale_a, scale_b, scale_out, alpha, beta, activation
    )
    if amax is not None:
        amax.copy_(outputs[1])
    return outputs[0] if shape is None else outputs[0].view(shape)
