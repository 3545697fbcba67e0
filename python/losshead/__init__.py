"""Fast, exact and repeatable losses and FP8 matmul for PyTorch, on NVIDIA GPUs and the CPU."""

import importlib.util

from losshead import _native
from losshead._align import TokenSpan, WordSpan, forced_align, merge_tokens, merge_words
from losshead._cross_entropy import CrossEntropyLoss, LinearCrossEntropyLoss, cross_entropy, linear_cross_entropy
from losshead._ctc import CTCLoss, LinearCTCLoss, ctc_loss, linear_ctc_loss
from losshead._errors import InputError, check
from losshead._margin import MultiLabelMarginLoss, multilabel_margin_loss
from losshead._matmul import matmul
from losshead._patch import patch
from losshead._preference import prefer
from losshead._quantize import quantize

__all__ = [
    "CTCLoss",
    "CrossEntropyLoss",
    "InputError",
    "LinearCTCLoss",
    "LinearCrossEntropyLoss",
    "MultiLabelMarginLoss",
    "TokenSpan",
    "WordSpan",
    "check",
    "cross_entropy",
    "ctc_loss",
    "forced_align",
    "linear_cross_entropy",
    "linear_ctc_loss",
    "matmul",
    "merge_tokens",
    "merge_words",
    "multilabel_margin_loss",
    "patch",
    "prefer",
    "quantize",
]
__version__: str = _native.VERSION

# torch brings NVIDIA's libraries as pip packages.
for _folder in getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", None) or ():
    _native.add_package_folder(_folder)
