from typing import Any

from torch import Tensor

from losshead._preference import Preference

VERSION: str

_Call = tuple[Tensor | None, Tensor | None, Tensor | None, bool]
_Scale = tuple[str, Tensor] | None

def ctc_loss(call: _Call, wishes: Preference, backend: str | None, arguments: tuple[Any, ...]) -> None: ...
def multilabel_margin_loss(call: _Call, wishes: Preference, arguments: tuple[Any, ...]) -> None: ...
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
