"""Registers functions as torch operators, and goes round the dispatcher where nothing needs it."""

from collections.abc import Callable
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch import Tensor

from losshead._errors import InputError, invalid

LIBRARY = torch.library.Library("losshead", "DEF")
_AUTOCAST = torch.float32, torch.float16, torch.bfloat16
# What a schema's scalar types take.
_SCALARS: dict[str, type] = {"str": str, "int": SupportsIndex, "float": SupportsFloat}


def is_eager() -> bool:
    """Whether nothing is tracing or transforming the call."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def is_transforming() -> bool:
    """Whether this is an eager call within `torch.func`."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def are_plain(arguments: tuple[Any, ...]) -> bool:
    """Whether each tensor's values are what its memory holds."""
    for argument in arguments:
        if isinstance(argument, Tensor) and (
            type(argument) not in (Tensor, torch.nn.Parameter)
            or argument.is_meta
            or argument.is_neg()
            or argument._is_zerotensor()
            or not torch._C._has_storage(argument)
        ):
            return False
    return True


def as_operands(arguments: tuple[Any, ...]) -> list[Any]:
    """The native module takes lengths as tuples too, and an operator only as tensors."""
    return [as_tensor(it) if type(it) is tuple else it for it in arguments]


def as_tensor(lengths: tuple[int, ...]) -> Tensor:
    return torch.tensor(lengths, dtype=None if lengths else torch.int64, device="cpu")


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The type that autocast gives the factors of a product, if it is on."""
    is_on = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    return torch.get_autocast_dtype(input.device.type) if is_on else None


def cast(factor: Any, dtype: torch.dtype | None) -> Any:
    """As autocast does, it leaves FP8 and float64 alone."""
    is_eligible = dtype is not None and factor is not None and factor.dtype in _AUTOCAST
    return factor.to(dtype) if is_eligible else factor


def _is_misaligned(argument: object) -> bool:
    """Tensors that are mapped from a file, as pretrained weights are, can start at any byte."""
    return isinstance(argument, Tensor) and argument.data_ptr() % argument.element_size() != 0


class Operator:
    """`allocate` makes the outputs from the arguments, and `fill` takes both and computes."""

    def __init__(self, schema: str, allocate: Callable[..., Any], fill: Callable[..., None]) -> None:
        self.allocate, self.fill = allocate, fill
        name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(name, self.compute, "CompositeExplicitAutograd")
        self.registered = getattr(torch.ops.losshead, name).default
        torch.library.register_fake(self.registered, self.pretend, lib=LIBRARY)

    def compute(self, *arguments: Any) -> Any:
        return self.complete(self.allocate(*arguments), arguments)

    def complete(self, outputs: Any, arguments: tuple[Any, ...]) -> Any:
        try:
            self.fill(outputs, *arguments)
        except TypeError:
            self.check_scalars(arguments)
            raise
        except InputError:
            if not any(map(_is_misaligned, arguments)):
                raise
            self.fill(outputs, *(it.clone() if _is_misaligned(it) else it for it in arguments))
        return outputs

    def check_scalars(self, arguments: tuple[Any, ...]) -> None:
        for parameter, value in zip(self.registered._schema.arguments, arguments, strict=True):
            kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
            if not isinstance(value, _SCALARS.get(kind, object)) and (
                value is not None or kind == str(parameter.real_type)
            ):
                raise invalid(parameter.name, repr(value), f"type {kind}") from None

    def pretend(self, *arguments: Any) -> Any:
        """One meta tensor brings a call here, so an output that is real would stay unwritten."""
        outputs = self.allocate(*arguments)
        is_real = not (outputs if isinstance(outputs, Tensor) else outputs[0]).is_meta
        for parameter, value in zip(self.registered._schema.arguments, arguments, strict=False):
            if is_real and isinstance(value, Tensor) and value.is_meta:
                raise invalid(parameter.name, "a meta tensor", "one on the input's device")
        return outputs

    def __call__(self, *arguments: Any) -> Any:
        if is_eager() and are_plain(arguments):
            return self.compute(*arguments)
        return self.registered(*as_operands(arguments))


def refuse_gradients(reason: str, **arguments: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, tensor in arguments.items():
            if tensor is not None and tensor.requires_grad:
                remedy = f"one that does not: {reason}, so detach it or use `torch.no_grad()`"
                raise invalid(name, "a tensor that requires a gradient", remedy)
