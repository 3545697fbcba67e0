import itertools
import math

import losshead
import pytest
import torch


def spelled(path):
    return [label for label, _ in itertools.groupby(path) if label != 0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_path_is_the_best_of_all(device, dtype):
    log_probs = torch.randn(3, 6, 3, device=device, requires_grad=True).log_softmax(2)
    targets, frames, labels = (
        torch.tensor([[1, 1, 2], [2, 1, 9], [9, 9, 9]], dtype=dtype, device=device),
        [6, 4, 2],
        [3, 2, 0],
    )
    paths, scores = losshead.forced_align(log_probs, targets, frames, torch.tensor(labels, device=device))
    assert paths.dtype == dtype and not scores.requires_grad
    for rows, target, length, count, path, score in zip(
        log_probs.tolist(), targets.tolist(), frames, labels, paths, scores, strict=True
    ):
        all_paths = (it for it in itertools.product(range(3), repeat=length) if spelled(it) == target[:count])
        best = max(all_paths, key=lambda it, rows=rows: sum(row[label] for row, label in zip(rows, it, strict=False)))
        assert path.tolist() == [*best] + [0] * (6 - length)
        assert score.tolist() == [row[label] for row, label in zip(rows, best, strict=False)] + [0] * (6 - length)


def test_a_target_that_is_too_long_is_an_error_at_once_or_is_skipped(device):
    logits, targets = torch.zeros(2, 2, 3, device=device), torch.tensor([[1, 2], [1, 1]], device=device)
    with pytest.raises(losshead.InputError, match="^align: sample 1 has a target that needs 3 frames"):
        losshead.forced_align(logits, targets)
    paths, scores = losshead.forced_align(logits, targets, input_kind="logits", skip_too_long=True)
    assert paths.tolist() == [[1, 2], [0, 0]] and scores[:, 0].tolist() == pytest.approx([-math.log(3), -math.inf])
    with pytest.raises(losshead.InputError, match=r"`log_probs`: got shape \[2, 3\]"):
        losshead.forced_align(logits[0], targets)
    with pytest.raises(losshead.InputError, match="`wildcard`: got 2"):
        losshead.forced_align(logits, targets, wildcard=2)


def test_spans_of_tokens_and_words_with_a_wildcard(device):
    said = torch.tensor([[0, 1, 1, 2, 4, 3, 0, 3, 0]], device=device)
    log_probs = (torch.nn.functional.one_hot(said) * 0.75 + 0.05).log()
    paths, scores = losshead.forced_align(log_probs, torch.tensor([[1, 2, 4, -1]]), wildcard=-1)
    tokens = losshead.merge_tokens(paths[0], scores[0])
    assert [(it.token, it.start, len(it)) for it in tokens] == [(1, 1, 2), (2, 3, 1), (4, 4, 1), (-1, 5, 3)]
    assert tokens[0].score == pytest.approx(math.log(0.8))
    words = losshead.merge_words(tokens, [2, 1], delimiter=4)
    assert [(it.start, it.end, round(it.confidence, 5)) for it in words] == [(1, 4, 0.8), (5, 8, 0.8)]
    with pytest.raises(losshead.InputError, match="`lengths`"):
        losshead.merge_words(tokens, [2, 1])
