"""A linear layer fused with a loss.

Autograd learns the upstream gradient late. So a reduced loss gets its gradients in forward, unrounded, and backward
only scales them. An unreduced one projects again.
"""

from typing import Any

import torch
from torch import Tensor

from losshead import _preference
from losshead._errors import require_tensors
from losshead._loss import NO_DOUBLE_BACKWARD, Loss, is_in_backward, math_dtype, restore, save, scaled
from losshead._operator import LIBRARY, Operator, autocast_dtype, cast


def _spread(wants: list[bool], gradients: Any) -> list[Tensor | None]:
    """The weight's, the bias's and the input's, from those that were wanted."""
    found = iter(gradients)
    return [next(found) if is_wanted else None for is_wanted in wants]


def _refuse_backward(ctx: Any, *upstream: Any) -> None:
    raise NotImplementedError("a losshead head cannot be trained once it is exported: use `torch.compile`")


class Head:
    """Its arguments are the weight, the bias and then the loss's."""

    def __init__(self, loss: Loss) -> None:
        def allocate(_upstream: Tensor | None, _limit: int | None, wants: list[bool], *arguments: Any) -> list[Tensor]:
            wanted = (it for it, is_wanted in zip(arguments[:3], wants, strict=True) if is_wanted)
            dtype = math_dtype(arguments[2])
            return [loss.forward.allocate(*arguments[2:]), *(torch.empty_like(it, dtype=dtype) for it in wanted)]

        def fill(
            outputs: list[Tensor], upstream: Tensor | None, limit: int | None, wants: list[bool], *arguments: Any
        ) -> None:
            (weight, bias, input, *_), (of_weight, of_bias, of_input) = arguments, _spread(wants, outputs[1:])
            call = outputs[0], of_input, upstream, is_in_backward(), (weight, bias, of_weight, of_bias)
            loss.run(call, _preference.for_products(input.dtype)._replace(workspace_limit=limit), arguments[2:])

        parameters = "Tensor? upstream, SymInt? limit, bool[] wants, Tensor linear_weight, Tensor? linear_bias"
        self.operator = Operator(f"linear_{loss.name}({parameters}, {loss.parameters}) -> Tensor[]", allocate, fill)
        torch.library.register_autograd(self.operator.registered, _refuse_backward, lib=LIBRARY)

    def apply(self, weight: Tensor, bias: Tensor | None, input: Tensor, *rest: Any) -> Tensor:
        require_tensors(linear_weight=weight, linear_bias=weight if bias is None else bias)
        wants = [torch.is_grad_enabled() and it is not None and it.requires_grad for it in (weight, bias, input)]
        loss: Tensor = _Fused.apply(self.operator, wants, autocast_dtype(input), weight, bias, input, *rest)
        return loss


class _Fused(torch.autograd.Function):
    """Autocast's rounding is inside, so that float32 master weights get float32 gradients."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, wants: list[bool], narrow: torch.dtype | None, *given: Any) -> Tensor:
        arguments = given if narrow is None else (*(cast(it, narrow) for it in given[:3]), *given[3:])
        ctx.operator, ctx.wants, ctx.is_reduced, ctx.count = operator, wants, given[3] != "none", len(given)
        ctx.limit = _preference.workspace_limit()
        ctx.dtypes = [None if it is None else it.dtype for it in given[:3]]
        outputs: list[Tensor] = operator(None, ctx.limit, wants if ctx.is_reduced else [False] * 3, *arguments)
        if ctx.is_reduced:
            ctx.save_for_backward(*outputs[1:])
        else:
            save(ctx, arguments)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(NO_DOUBLE_BACKWARD)
        if ctx.is_reduced:
            pairs = zip(_spread(ctx.wants, ctx.saved_tensors), ctx.dtypes, strict=True)
            gradients = [None if it is None else scaled(it, upstream, dtype) for it, dtype in pairs]
        else:
            gradients = _spread(ctx.wants, ctx.operator(upstream, ctx.limit, ctx.wants, *restore(ctx))[1:])
        return None, None, None, *gradients, *[None] * (ctx.count - 3)
