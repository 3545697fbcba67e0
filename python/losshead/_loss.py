"""What every loss shares: its two operators, and their place in autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from losshead import _preference
from losshead._operator import LIBRARY, Operator, are_plain, as_operands, is_eager, is_transforming
from losshead._preference import Preference

# A head's weight and bias, and their gradients.
Layer = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# The loss, the input's gradient, the upstream gradient, whether a backward pass is running, and any head.
Call = tuple[Tensor | None, Tensor | None, Tensor | None, bool, Layer | None]
NO_DOUBLE_BACKWARD = "losshead's losses have no double backward"


def math_dtype(input: Tensor) -> torch.dtype:
    return torch.float64 if input.dtype is torch.float64 else torch.float32


def is_in_backward() -> bool:
    """Checkpointing runs forward again there."""
    return torch._C._current_graph_task_id() != -1


class Loss:
    """Its arguments are the input, the reduction and then `parameters`. Only the input has a gradient.

    `samples` gives the shape of an unreduced loss from the input's.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        samples: Callable[[torch.Size], tuple[int, ...]],
        run: Callable[[Call, Preference, Any], None],
    ) -> None:
        def new_loss(input: Tensor, reduction: str, *_: Any) -> Tensor:
            return input.new_empty(samples(input.shape) if reduction == "none" else (), dtype=math_dtype(input))

        def fill_loss(loss: Tensor, *arguments: Any) -> None:
            run((loss, None, None, is_in_backward(), None), _preference.current(), arguments)

        def new_gradient(_upstream: Tensor, input: Tensor, *_: Any) -> Tensor:
            return torch.empty_like(input)

        def fill_gradient(gradient: Tensor, upstream: Tensor, *arguments: Any) -> None:
            run((None, gradient, upstream, True, None), _preference.current(), arguments)

        parameters = f"Tensor input, str reduction, {parameters}"
        self.name, self.parameters, self.run = name, parameters, run
        self.forward = Operator(f"{name}({parameters}) -> Tensor", new_loss, fill_loss)
        self.backward = Operator(
            f"{name}_backward(Tensor upstream, {parameters}) -> Tensor", new_gradient, fill_gradient
        )
        torch.library.register_autograd(self.forward.registered, self.gradients, setup_context=save, lib=LIBRARY)
        torch.library.register_autograd(self.backward.registered, _Backward.backward, lib=LIBRARY)

    def __call__(self, *arguments: Any) -> Tensor:
        apply: Callable[..., Tensor] = self.forward.registered
        if is_eager() and are_plain(arguments):
            return _apply_eagerly(self, self.forward.compute, *arguments)
        if is_transforming():
            apply = partial(_Forward.apply, self, self.forward)
        return apply(*as_operands(arguments))

    def gradients(self, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments = restore(ctx)
        if torch.is_grad_enabled():
            gradient = _Backward.apply(self.backward, upstream, *arguments)
        else:
            gradient = self.backward(upstream, *arguments)
        return gradient, *[None] * (len(arguments) - 1)


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*[it if isinstance(it, Tensor) else None for it in inputs])
    ctx.others = [None if isinstance(it, Tensor) else it for it in inputs]


def restore(ctx: Any) -> list[Any]:
    return [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


class _Forward(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(loss: Loss, compute: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return compute(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.loss = inputs[0]
        save(ctx, inputs[2:], output)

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
        raise NotImplementedError(NO_DOUBLE_BACKWARD)
