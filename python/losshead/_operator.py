"""Registers functions as torch operators, and goes round the dispatcher where nothing needs it."""

from collections.abc import Callable
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_compiling

from losshead import _native
from losshead._errors import invalid

LIBRARY = torch.library.Library("losshead", "DEF")
_AUTOCAST = torch.float32, torch.float16, torch.bfloat16
# What a schema's scalar types take.
_SCALARS: dict[str, type] = {"str": str, "int": SupportsIndex, "float": SupportsFloat}


def is_direct(arguments: tuple[Any, ...]) -> bool:
    """Whether the call may go round the dispatcher."""
    return not is_compiling() and _native.is_direct(arguments)


def is_transforming() -> bool:
    """Whether this is an eager call within `torch.func`."""
    return not is_compiling() and torch._C._are_functorch_transforms_active()


def as_operands(arguments: tuple[Any, ...]) -> list[Any]:
    """The native module takes lengths as tuples too, and an operator only as tensors."""
    return [as_tensor(it) if type(it) is tuple else it for it in arguments]


def as_tensor(lengths: tuple[int, ...]) -> Tensor:
    return torch.tensor(lengths, dtype=None if lengths else torch.int64, device="cpu")


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The type that autocast gives the factors of a product, if it is on."""
    is_on = torch._C._is_any_autocast_enabled() and not input.is_meta and torch.is_autocast_enabled(input.device.type)
    return torch.get_autocast_dtype(input.device.type) if is_on else None


def cast(factor: Any, dtype: torch.dtype | None) -> Any:
    """As autocast does, it leaves FP8 and float64 alone."""
    is_eligible = dtype is not None and factor is not None and factor.dtype in _AUTOCAST
    return factor.to(dtype) if is_eligible else factor


def _aligned(argument: Any) -> Any:
    """Tensors that are mapped from a file, as pretrained weights are, can start at any byte."""
    is_misaligned = isinstance(argument, Tensor) and argument.data_ptr() % argument.element_size() != 0
    return argument.clone() if is_misaligned else argument


class Operator:
    """`allocate` makes the outputs from the arguments, and `fill` takes both and computes."""

    def __init__(self, schema: str, allocate: Callable[..., Any], fill: Callable[..., None]) -> None:
        self.allocate, self.fill = allocate, fill
        name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(name, lambda *arguments: self.compute(*map(_aligned, arguments)), "CompositeExplicitAutograd")
        self.registered = getattr(torch.ops.losshead, name).default
        torch.library.register_fake(self.registered, self.pretend, lib=LIBRARY)

    def compute(self, *arguments: Any) -> Any:
        outputs = self.allocate(*arguments)
        self.checked(arguments, self.fill, outputs, *arguments)
        return outputs

    def checked(self, arguments: tuple[Any, ...], work: Callable[..., None], *given: Any) -> None:
        """Does `work(*given)`. If a scalar among the operator's `arguments` has the wrong type, the error names it."""
        try:
            work(*given)
        except TypeError:
            for parameter, value in zip(self.registered._schema.arguments, arguments, strict=True):
                kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
                is_absent = value is None and kind != str(parameter.real_type)
                if not is_absent and not isinstance(value, _SCALARS.get(kind, object)):
                    raise invalid(parameter.name, repr(value), f"type {kind}") from None
            raise

    def pretend(self, *arguments: Any) -> Any:
        """One meta tensor brings a call here, so an output that is real would stay unwritten."""
        outputs = self.allocate(*arguments)
        is_real = not (outputs if isinstance(outputs, Tensor) else outputs[0]).is_meta
        for parameter, value in zip(self.registered._schema.arguments, arguments, strict=False):
            if is_real and isinstance(value, Tensor) and value.is_meta:
                raise invalid(parameter.name, "a meta tensor", "one on the input's device")
        return outputs

    def __call__(self, *arguments: Any) -> Any:
        if is_direct(arguments):
            return self.compute(*arguments)
        return self.registered(*as_operands(arguments))


def refuse_gradients(reason: str, **arguments: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, tensor in arguments.items():
            if tensor is not None and tensor.requires_grad:
                remedy = f"one that does not: {reason}, so detach it or use `torch.no_grad()`"
                raise invalid(name, "a tensor that requires a gradient", remedy)
