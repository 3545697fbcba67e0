"""Registers functions as torch operators, and goes round the dispatcher where nothing needs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from losshead._errors import invalid

LIBRARY = torch.library.Library("losshead", "DEF")


def is_eager() -> bool:
    """Whether nothing is tracing or transforming the call."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def are_plain(arguments: tuple[Any, ...]) -> bool:
    """Whether each tensor's values are what its memory holds."""
    for argument in arguments:
        if isinstance(argument, Tensor) and (
            type(argument) not in (Tensor, torch.nn.Parameter)
            or argument.is_meta
            or argument.is_neg()
            or not torch._C._has_storage(argument)
        ):
            return False
    return True


def as_operands(arguments: tuple[Any, ...]) -> list[Any]:
    """The native module takes lengths as tuples too, and an operator only as tensors."""
    return [torch.tensor(it, dtype=torch.int64, device="cpu") if type(it) is tuple else it for it in arguments]


class Operator:
    """`allocate` makes the outputs from the arguments, and `fill` takes both and computes."""

    def __init__(self, schema: str, allocate: Callable[..., Any], fill: Callable[..., None]) -> None:
        self.allocate, self.fill = allocate, fill
        name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(name, self.compute, "CompositeExplicitAutograd")
        self.registered = getattr(torch.ops.losshead, name).default
        torch.library.register_fake(self.registered, allocate, lib=LIBRARY)

    def compute(self, *arguments: Any) -> Any:
        outputs = self.allocate(*arguments)
        self.fill(outputs, *arguments)
        return outputs

    def __call__(self, *arguments: Any) -> Any:
        if is_eager() and are_plain(arguments):
            return self.compute(*arguments)
        return self.registered(*as_operands(arguments))


def refuse_gradients(function: str, **arguments: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, tensor in arguments.items():
            if tensor is not None and tensor.requires_grad:
                remedy = f"one that does not: `{function}` is for inference, so detach it or use `torch.no_grad()`"
                raise invalid(name, "a tensor that requires a gradient", remedy)
