"""Whatever `torch.nn.functional` takes, and a clear error for the rest."""

import pickle

import losshead
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from batches import assert_matches, assert_near, ctc, each_loss, each_reduction, margin

BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@each_loss
@each_reduction
@pytest.mark.parametrize("dtype", BOUNDS)
def test_results_are_torchs(device, make, reduction, dtype):
    batch = make(device, dtype)
    before = batch.input.detach().clone()
    loss = batch.loss(reduction=reduction)
    assert loss.dtype == (dtype if dtype == torch.float64 else torch.float32)
    assert_matches(batch, loss, BOUNDS[dtype], reduction=reduction)
    assert torch.equal(batch.input, before)


LENGTH_FORMS = {
    "list": lambda it: it.tolist(),
    "tuple": lambda it: tuple(it.tolist()),
    "list of tensors": list,
    "array": lambda it: np.array(it.tolist()),
    "on the CPU": lambda it: it.cpu(),
    "int32": lambda it: it.int(),
    "uint8": lambda it: it.byte(),
    "column": lambda it: it[:, None],
    "strided": lambda it: it.repeat_interleave(2)[::2],
}


@pytest.mark.parametrize("form", LENGTH_FORMS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32])
def test_lengths_and_targets_come_in_any_form(device, form, dtype):
    batch = ctc(device)
    targets, *lengths = batch.labels
    concatenated = torch.cat([row[:length] for row, length in zip(targets, lengths[1], strict=True)])
    for given in targets, targets.cpu(), concatenated, concatenated.cpu():
        assert_matches(batch, losshead.ctc_loss(batch.input, given.to(dtype), *map(LENGTH_FORMS[form], lengths)))


def test_lengths_on_the_host_may_change_before_backward(device):
    batch = ctc(device)
    targets, frames, labels = batch.labels[0], batch.labels[1].tolist(), batch.labels[2].cpu().clone()
    loss = losshead.ctc_loss(batch.input, targets, frames, labels, reduction="none")
    frames.clear()
    labels.numpy()[:] = 0
    assert_matches(batch, loss, reduction="none")


@each_reduction
def test_unbatched_inputs_give_scalars_that_can_be_scaled_in_place(device, reduction):
    one, row, lone = ctc(device, batch=1), margin(device, batch=1), margin(device, batch=1, classes=1)
    one.labels = one.labels[0][0, : one.labels[2][0]], one.labels[1][0], one.labels[2][0]
    row.labels, lone.labels = (row.labels[0][0],), (lone.labels[0][0, 0],)
    for batch in one.with_input(one.input[:, 0]), row.with_input(row.input[0]), lone.with_input(lone.input[0, 0]):
        loss = batch.loss(reduction=reduction)
        loss *= 4
        assert loss.shape == ()
        assert_matches(batch, loss / 4, reduction=reduction)


@each_loss
def test_inputs_have_any_strides(device, make):
    batch = make(device)
    input = batch.input.detach()
    negated = torch.complex(input, -input).conj().imag
    gapped, offset = input.repeat_interleave(2, -1)[..., ::2], F.pad(input, (1, 0))[..., 1:]
    for view in input.transpose(0, 1).contiguous().transpose(0, 1), gapped, offset, input[:1].expand_as(input), negated:
        strided = batch.with_input(view)
        assert_matches(strided, strided.loss())


@each_loss
def test_a_mapped_tensor_may_start_at_any_byte(make):
    batch = make("cpu")
    memory = bytearray(b"-" + batch.input.detach().numpy().tobytes())
    batch = batch.with_input(torch.frombuffer(memory, dtype=torch.float32, offset=1).view_as(batch.input))
    assert_matches(batch, batch.loss())


def test_input_kinds_agree(device):
    batch = ctc(device, torch.float64)
    logits = (batch.input.detach() + torch.randn_like(batch.input[..., :1])).requires_grad_()
    assert_matches(batch, batch.loss(input_kind="logits"), 1e-6)
    assert_near(batch.loss(logits, input_kind="logits"), batch.loss())
    assert torch.autograd.gradcheck(lambda it: batch.loss(it, input_kind="scores"), logits)


def test_modules_keep_their_options(device):
    batch, row = ctc(device), margin(device)
    batch.labels[0].sub_(1)
    batch.labels[1][0] = 0
    options = dict(blank=6, reduction="none", zero_infinity=True)
    module = pickle.loads(pickle.dumps(losshead.CTCLoss(**options)))
    assert_matches(batch, module(batch.input, *batch.labels), **options)
    shifted = losshead.CTCLoss(**options, input_kind="logits")(batch.input + 1, *batch.labels)
    assert_near(shifted, batch.loss(**options))
    assert_matches(row, losshead.MultiLabelMarginLoss(reduction="sum")(row.input, *row.labels), reduction="sum")
    with pytest.warns(UserWarning, match="deprecated"):
        assert_matches(row, row.loss(reduce=False), reduction="none")


def test_empty_batches_and_targets_have_results(device):
    nothing = torch.zeros(4, 0, 3, device=device, requires_grad=True)
    loss = losshead.ctc_loss(nothing, torch.tensor([]), [], [])
    assert loss.item() == 0 and torch.autograd.grad(loss, nothing)[0].shape == nothing.shape
    silent = losshead.ctc_loss(torch.zeros(3, 1, 4, device=device), torch.tensor([]), [3], [0], input_kind="logits")
    assert silent.item() == pytest.approx(3 * np.log(4))
    with pytest.raises(losshead.InputError, match="`blank`: got 1.0"):
        losshead.ctc_loss(nothing, torch.tensor([]), [], [], blank=1.0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_target_of_another_length_is_named(device):
    with pytest.raises(losshead.InputError, match=r"`target`: got shape \[3\], expected shape \[5\]"):
        losshead.cross_entropy(torch.zeros(5, 4, device=device), torch.zeros(3, dtype=torch.int64, device=device))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(log_probs=[0.0]), "`log_probs`: got list, expected a tensor"),
        (dict(log_probs=torch.zeros(4)), r"`input`: got shape \[4\]"),
        (dict(log_probs=torch.zeros(1, 4, 1, 3)), r"`input`: got shape \[1, 4, 1, 3\]"),
        (dict(log_probs=torch.zeros(4, 1, 3, dtype=torch.int64)), "`input`: got type i64"),
        (dict(log_probs=torch.zeros(4, 1, 3, dtype=torch.complex64)), "`input`: got type torch.complex64"),
        (dict(targets=torch.tensor([[3]])), "sample 0 has label 3"),
        (dict(targets=torch.tensor([[0]])), "sample 0 has the blank"),
        (dict(input_lengths=[5]), "sample 0 has input length 5"),
        (dict(input_lengths=[4, 4]), r"`input_lengths`: got shape \[2\]"),
        (dict(input_lengths=[4.0]), "`input_lengths`: got 4.0, expected integers"),
        (dict(target_lengths=torch.tensor([1.0])), "`target_lengths`: got type torch.float32"),
        (dict(blank=1.0), "`blank`: got 1.0, expected type int"),
        (dict(reduction=None), "`reduction`: got None, expected type str"),
        (dict(blank=-1), "`blank`: got -1"),
        (dict(blank=3), "`blank`: got 3"),
        (dict(reduction="avg"), '`reduction`: got "avg", expected "none" or "sum" or "mean"'),
        (dict(input_kind="probs"), '`input_kind`: got "probs"'),
    ],
)
def test_bad_input_is_a_value_error_and_a_runtime_error(change, words):
    good = dict(log_probs=torch.zeros(4, 1, 3), targets=torch.tensor([[1]]), input_lengths=[4], target_lengths=[1])
    with pytest.raises(ValueError, match=words) as caught:
        losshead.ctc_loss(**good | change)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), RuntimeError)


def test_preferences_reach_the_plan_and_are_undone(device):
    batch = ctc(device)
    with losshead.prefer(workspace_limit=16), pytest.raises(losshead.InputError, match="`workspace_limit`: got 16"):
        batch.loss()
    with pytest.raises(losshead.InputError, match="`reduced_precision`: got False"):
        losshead.prefer(ctc_backend="cudnn")
    pinned = losshead.prefer(ctc_backend="cudnn", reduced_precision=True)
    with pinned, pytest.raises(losshead.InputError, match="(?i)cudnn"):
        batch.loss()
    with losshead.prefer(tuned=True):
        assert_matches(batch, batch.loss())
    with pytest.raises(losshead.InputError, match="`ctc_backend`: got 'warp'"):
        losshead.prefer(ctc_backend="warp")
    assert_matches(batch, batch.loss())
