"""What every loss shares: its two operators, and their place in autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from losshead import _native, _preference
from losshead._operator import LIBRARY, Operator, as_operands, is_direct, is_transforming
from losshead._preference import Preference

# A head's weight and bias, and their gradients.
Layer = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# The loss, the input's gradient, the upstream gradient, whether a backward pass is running, and any head.
Call = tuple[Tensor | None, Tensor | None, Tensor | None, bool, Layer | None]
# A gradient of these types can be scaled later, and still be rounded only as its type is.
_UNROUNDED = torch.float32, torch.float64
_NARROW = torch.float16, torch.bfloat16
# Up to this many 16-bit elements, on the CPU and on a GPU, widening them takes less time than a second pass.
_MOST_WIDENED = 1 << 16, 1 << 22
NO_DOUBLE_BACKWARD = "losshead's losses have no double backward"


def math_dtype(input: Tensor) -> torch.dtype:
    return torch.float64 if input.dtype is torch.float64 else torch.float32


def is_in_backward() -> bool:
    """Checkpointing runs forward again there."""
    return torch._C._current_graph_task_id() != -1


def _is_captured(tensor: Tensor) -> bool:
    """Whether work on it would go into a CUDA graph."""
    return tensor.is_cuda and torch._C._cuda_isCurrentStreamCapturing()


def _is_worth_widening(input: Tensor) -> bool:
    """cuDNN must refuse 16 bits at every size alike."""
    is_small = input.dtype in _NARROW and input.numel() <= _MOST_WIDENED[input.is_cuda]
    return is_small and _preference.current_ctc_backend() != "cudnn"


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
        if not is_direct(arguments):
            apply = partial(_Transformed.apply, self) if is_transforming() else self.forward.registered
            loss: Tensor = apply(*as_operands(arguments))
            return loss
        input = arguments[0]
        is_early = (
            input.requires_grad
            and (input.dtype in _UNROUNDED or _is_worth_widening(input))
            and arguments[1] != "none"
            and torch.is_grad_enabled()
            and not _is_captured(input)
        )
        result: Tensor = (_apply_early if is_early else _apply_late)(input, self, arguments)
        return result

    def gradients(self, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments = restore(ctx)
        if torch.is_grad_enabled():
            gradient = _Backward.apply(self.backward, upstream, *arguments)
        else:
            gradient = self.backward(upstream, *arguments)
        return gradient, *[None] * (len(arguments) - 1)


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    tensors = [it if isinstance(it, Tensor) else None for it in inputs]
    ctx.save_for_backward(*tensors)
    ctx.others = [it if tensor is None else None for it, tensor in zip(inputs, tensors, strict=True)]


def restore(ctx: Any) -> list[Any]:
    return [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


def scaled(gradient: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
    """A gradient that forward saved, times the upstream one and rounded once. At its last use it is overwritten."""
    if is_direct((gradient, upstream)):
        is_kept = torch._C._autograd._get_current_graph_task_keep_graph() or _is_captured(upstream)
        result = gradient if gradient.dtype is dtype and not is_kept else torch.empty_like(gradient, dtype=dtype)
        if _native.scale_gradient(None if result is gradient else gradient, upstream, result):
            return result
    return (gradient * upstream).to(dtype)


def _direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`apply` without its Python wrapper, which only deals with what `is_direct` has ruled out."""
    apply: Callable[..., Any] = super(Function, function).apply  # type: ignore[misc]
    return apply


# The next two have no `setup_context`, with which torch inspects the signature at each call.
class _Early(Function):
    """Forward computes the gradient too, and backward scales it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, loss: Loss, arguments: tuple[Any, ...]) -> Tensor:
        wide = input
        if input.dtype in _NARROW:
            wide = input.float()
            arguments = wide, *arguments[1:]
        result, gradient = wide.new_empty(()), torch.empty_like(wide)
        call = result, gradient, None, is_in_backward(), None
        loss.forward.checked(arguments, loss.run, call, _preference.current(), arguments)
        ctx.save_for_backward(input, gradient)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        input, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _Backward.apply(lambda *it: it[0] * it[1], gradient, upstream, input), None, None
        return scaled(gradient, upstream, input.dtype), None, None


class _Late(Function):
    """Backward starts again from the arguments."""

    @staticmethod
    def forward(ctx: Any, _input: Tensor, loss: Loss, arguments: tuple[Any, ...]) -> Any:
        ctx.loss = loss
        save(ctx, arguments)
        return loss.forward.compute(*arguments)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.loss.gradients(ctx, upstream)[0], None, None


_apply_early, _apply_late = _direct_apply(_Early), _direct_apply(_Late)


class _Transformed(Function):
    """The form that `torch.func` needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(loss: Loss, *arguments: Any) -> Any:
        return loss.forward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.loss = inputs[0]
        save(ctx, inputs[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.loss.gradients(ctx, upstream)


class _Backward(Function):
    """A gradient that refuses to be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(compute: Callable[..., Any], *arguments: Any) -> Any:
        return compute(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is needed."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise NotImplementedError(NO_DOUBLE_BACKWARD)
