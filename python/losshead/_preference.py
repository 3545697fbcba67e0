"""What calls ask of their plans."""

from typing import Literal, NamedTuple

import torch

from losshead._change import Change
from losshead._errors import invalid


class Preference(NamedTuple):
    """The native module reads these by position."""

    reduced_precision: bool = False
    deterministic: bool = True
    tuned: bool = False
    workspace_limit: int | None = None


_preference = Preference()
_ctc_backend: str | None = None


def current() -> Preference:
    if not _preference.deterministic and torch.are_deterministic_algorithms_enabled():
        return _preference._replace(deterministic=True)
    return _preference


def for_products(dtype: torch.dtype) -> Preference:
    if dtype is torch.float32 and torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32":
        return current()._replace(reduced_precision=True)
    return current()


def workspace_limit() -> int | None:
    return _preference.workspace_limit


def current_ctc_backend() -> str | None:
    return _ctc_backend


def prefer(
    *,
    tuned: bool = False,
    ctc_backend: Literal["native", "cudnn"] | None = None,
    reduced_precision: bool = False,
    deterministic: bool = True,
    workspace_limit: int | None = None,
) -> Change:
    """Sets every preference, for all threads and for backward passes. The result is a context manager.

    Args:
        tuned: On a GPU, race the candidates at each new size and store the winner. A race waits for the stream.
        ctc_backend: Pins CTC's back end. cuDNN needs `reduced_precision`, and labels and lengths on the CPU.
        reduced_precision: Allows TF32, FP8's fast accumulation and cuDNN's CTC.
        deterministic: False allows bits that change from run to run, unless torch is set to be deterministic.
        workspace_limit: The most bytes of scratch memory that a call may take.
    """
    if ctc_backend not in (None, "native", "cudnn"):
        raise invalid("ctc_backend", repr(ctc_backend), '"native", "cudnn" or None')
    if ctc_backend == "cudnn" and not reduced_precision:
        raise invalid("reduced_precision", False, "True for cuDNN's CTC, which can underflow")
    if workspace_limit is not None and not 0 <= workspace_limit < 2**63:
        raise invalid("workspace_limit", workspace_limit, "a number of bytes")
    limit = None if workspace_limit is None else int(workspace_limit)
    before = _preference, _ctc_backend
    _set(Preference(bool(reduced_precision), bool(deterministic), bool(tuned), limit), ctc_backend)
    return Change(lambda: _set(*before))


def _set(preference: Preference, ctc_backend: str | None) -> None:
    global _preference, _ctc_backend
    _preference, _ctc_backend = preference, ctc_backend
