"""Errors, and those that a GPU finds after its call has returned."""

import torch

from losshead import _native


class InputError(ValueError, RuntimeError):
    """An argument is wrong, or asks for what the device cannot do."""

    __module__ = "losshead"


def invalid(argument: str, found: object, expected: str) -> InputError:
    """In the words that the library uses."""
    return InputError(f"`{argument}`: got {found}, expected {expected}")


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise invalid(name, type(value).__name__, "a tensor")


def check() -> None:
    """Waits for the GPUs in use, and raises an `InputError` if a loss has met a bad label or length on one.

    Without this call, a later loss raises it. Either way it is raised once. It does nothing while
    the current stream is being captured.
    """
    gpus = set(_native.used_gpus())
    if gpus and not torch.cuda.is_current_stream_capturing():
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        _native.raise_report()
