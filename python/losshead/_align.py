"""Forced alignment, and the spans of its tokens and words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from losshead import _native, _preference
from losshead._errors import invalid, require_tensors
from losshead._labels import InputKind, Lengths, as_integers, as_lengths
from losshead._loss import math_dtype
from losshead._operator import Operator


def _allocate(input: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = input.shape[1], input.shape[0]
    return input.new_empty(shape, dtype=targets.dtype), input.new_empty(shape, dtype=math_dtype(input))


def _fill(outputs: tuple[Tensor, Tensor], *arguments: Any) -> None:
    _native.forced_align(outputs, _preference.current(), arguments[:4], arguments[4:])


_ALIGN = Operator(
    "forced_align(Tensor input, Tensor targets, Tensor input_lengths, Tensor target_lengths, SymInt blank, "
    "str input_kind, SymInt? wildcard, bool skip_too_long) -> (Tensor, Tensor)",
    _allocate,
    _fill,
)


def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
    blank: int = 0,
    *,
    input_kind: InputKind = "log_probs",
    wildcard: int | None = None,
    skip_too_long: bool = False,
) -> tuple[Tensor, Tensor]:
    """The likeliest path for each target, as `torchaudio.functional.forced_align` gives it, for any batch size.

    On a GPU it waits for the result, so that a bad sample is an error at once.

    Args:
        log_probs: `[batch, frames, classes]`, with any strides.
        targets: `[batch, width]`.
        input_lengths: The frames that each sample uses: by default all.
        target_lengths: The labels that each sample has: by default all.
        blank: The blank's class.
        input_kind: With "logits", the scores are normalised.
        wildcard: A label that is no class, such as -1, and stands for any speech.
        skip_too_long: A target too long for its frames is no error, but gets blanks with scores of -infinity.

    Returns:
        Each frame's label and its score, `[batch, frames]` each. Padding gets the blank and zero.
    """
    require_tensors(log_probs=log_probs, targets=targets)
    for name, tensor, shape in ("log_probs", log_probs, "batch, frames, classes"), ("targets", targets, "batch, width"):
        if tensor.dim() != shape.count(",") + 1:
            raise invalid(name, f"shape {list(tensor.shape)}", f"[{shape}]")
    batch, frames, _ = log_probs.shape
    outputs: tuple[Tensor, Tensor] = _ALIGN(
        log_probs.detach().transpose(0, 1),
        as_integers(targets, log_probs),
        as_lengths("input_lengths", (frames,) * batch if input_lengths is None else input_lengths, log_probs),
        as_lengths(
            "target_lengths", (targets.shape[1],) * batch if target_lengths is None else target_lengths, log_probs
        ),
        blank,
        input_kind,
        wildcard,
        bool(skip_too_long),
    )
    return outputs


@dataclass
class TokenSpan:
    """Frames `start` up to `end`. `score` is the mean of their scores, and `confidence` their mean probability."""

    token: int
    start: int
    end: int
    score: float
    confidence: float

    def __len__(self) -> int:
        return self.end - self.start


@dataclass
class WordSpan:
    """Frames `start` up to `end`. `confidence` is the mean over its tokens' frames."""

    start: int
    end: int
    confidence: float


def merge_tokens(tokens: Tensor, scores: Tensor, blank: int = 0) -> list[TokenSpan]:
    """One span for each run of a label in one sample's path, as `torchaudio.functional.merge_tokens` gives them.

    The scores may be log-probabilities or probabilities.
    """
    require_tensors(tokens=tokens, scores=scores)
    if tokens.dim() != 1 or scores.dim() != 1 or tokens.is_floating_point():
        found = f"shapes {list(tokens.shape)} and {list(scores.shape)}, with {tokens.dtype} labels"
        raise invalid("tokens, scores", found, "one sample's integer labels and their scores")
    return [TokenSpan(*span) for span in _native.token_spans(tokens.tolist(), scores.tolist(), blank)]


def merge_words(spans: Sequence[TokenSpan], lengths: Sequence[int], delimiter: int | None = None) -> list[WordSpan]:
    """Groups tokens into words of these lengths, after leaving out the delimiters."""
    tokens = [(it.token, it.start, it.end, it.score, it.confidence) for it in spans]
    return [WordSpan(*span) for span in _native.word_spans(tokens, list(lengths), delimiter)]
