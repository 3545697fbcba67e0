"""What every loss shares: its two operators, and their place in autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from losshead._operator import LIBRARY, Operator, are_plain, as_operands, is_eager

# The loss, the gradient, the upstream gradient, and whether a backward pass is running.
Call = tuple[Tensor | None, Tensor | None, Tensor | None, bool]


class Loss:
    """Its arguments are the input, the reduction and then `parameters`. Only the input has a gradient.

    `samples` picks the dimensions of the input that an unreduced loss keeps.
    """

    def __init__(self, name: str, parameters: str, samples: slice, run: Callable[[Call, Any], None]) -> None:
        def new_loss(input: Tensor, reduction: str, *_: Any) -> Tensor:
            dtype = torch.float64 if input.dtype is torch.float64 else torch.float32
            return input.new_empty(input.shape[samples] if reduction == "none" else (), dtype=dtype)

        def fill_loss(loss: Tensor, *arguments: Any) -> None:
            # Checkpointing runs forward again within backward.
            run((loss, None, None, torch._C._current_graph_task_id() != -1), arguments)

        def new_gradient(_upstream: Tensor, input: Tensor, *_: Any) -> Tensor:
            return torch.empty_like(input)

        def fill_gradient(gradient: Tensor, upstream: Tensor, *arguments: Any) -> None:
            run((None, gradient, upstream, True), arguments)

        parameters = f"Tensor input, str reduction, {parameters}"
        self.forward = Operator(f"{name}({parameters}) -> Tensor", new_loss, fill_loss)
        self.backward = Operator(
            f"{name}_backward(Tensor upstream, {parameters}) -> Tensor", new_gradient, fill_gradient
        )
        torch.library.register_autograd(self.forward.registered, self.gradients, setup_context=_save, lib=LIBRARY)
        torch.library.register_autograd(self.backward.registered, _Backward.backward, lib=LIBRARY)

    def __call__(self, *arguments: Any) -> Tensor:
        apply: Callable[..., Tensor] = self.forward.registered
        if is_eager() and are_plain(arguments):
            return _apply_eagerly(self, self.forward.compute, *arguments)
        if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
            apply = partial(_Forward.apply, self, self.forward)
        return apply(*as_operands(arguments))

    def gradients(self, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [
            other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        if torch.is_grad_enabled():
            gradient = _Backward.apply(self.backward, upstream, *arguments)
        else:
            gradient = self.backward(upstream, *arguments)
        return gradient, *[None] * (len(arguments) - 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*[it if isinstance(it, Tensor) else None for it in inputs])
    ctx.others = [None if isinstance(it, Tensor) else it for it in inputs]


class _Forward(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(loss: Loss, compute: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return compute(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.loss = inputs[0]
        _save(ctx, inputs[2:], output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.loss.gradients(ctx, upstream)


# `Function.apply` inspects the signature at each call, which costs more than a small loss does.
_apply_eagerly: Callable[..., Tensor] = super(Function, _Forward).apply


class _Backward(Function):
    """A gradient that refuses to be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(compute: Operator, *arguments: Any) -> Any:
        return compute(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is needed."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise NotImplementedError("losshead's losses have no double backward: use torch's own for second derivatives")
