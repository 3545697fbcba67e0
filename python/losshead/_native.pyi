from typing import Any

from torch import Tensor

from losshead._loss import Call
from losshead._preference import Preference

VERSION: str

_Scale = tuple[str, Tensor] | None

def ctc_loss(call: Call, wishes: Preference, backend: str | None, arguments: tuple[Any, ...]) -> None: ...
def cross_entropy_loss(call: Call, wishes: Preference, arguments: tuple[Any, ...]) -> None: ...
def multilabel_margin_loss(call: Call, wishes: Preference, arguments: tuple[Any, ...]) -> None: ...
def matmul(
    outputs: tuple[Tensor, Tensor | None],
    wishes: Preference,
    terms: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    scales: tuple[_Scale, _Scale, Tensor | None],
    alpha: float,
    beta: float,
    activation: str | None,
) -> None: ...
def quantize(outputs: tuple[Tensor, Tensor], input: Tensor, scaling: str) -> None: ...
def raise_report() -> None: ...
def used_gpus() -> list[int]: ...
def add_package_folder(folder: str) -> None: ...
