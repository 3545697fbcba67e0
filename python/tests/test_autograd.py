"""The losses within torch's machinery."""

import losshead
import pytest
import torch
from batches import assert_matches, assert_near, ctc, each_loss, each_reduction, entropy, margin
from torch.utils.checkpoint import checkpoint


@each_reduction
def test_gradcheck(device, reduction):
    speech, row = ctc(device, torch.float64, frames=6, width=2), margin(device, torch.float64)
    for loss, input in [
        (lambda it: speech.loss(it.log_softmax(2), reduction=reduction), speech.input),
        (lambda it: speech.loss(it, reduction=reduction, input_kind="logits"), speech.input),
        (lambda it: row.loss(it, reduction=reduction), row.input),
    ]:
        assert torch.autograd.gradcheck(loss, input, check_batched_grad=True)


@each_reduction
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(device, reduction, dtype):
    speech, row = ctc(device, dtype), margin(device, dtype)
    speech = speech.with_input(speech.input.transpose(0, 1).contiguous().transpose(0, 1))
    for name, batch, options in [
        ("ctc_loss", speech, (0, False, "logits")),
        ("multilabel_margin_loss", row, ()),
        ("cross_entropy", entropy(device, dtype), (None, -100, 0.1, 0.0, None)),
    ]:
        arguments = reduction, *batch.labels, *options
        forward, backward = getattr(torch.ops.losshead, name), getattr(torch.ops.losshead, f"{name}_backward")
        upstream = torch.randn_like(forward(batch.input, *arguments))
        assert set(torch.library.opcheck(forward, (batch.input, *arguments)).values()) == {"SUCCESS"}
        assert set(torch.library.opcheck(backward, (upstream, batch.input.detach(), *arguments)).values()) == {
            "SUCCESS"
        }


@each_loss
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_retained_graph_gives_the_same_bits_under_deterministic_algorithms(device, make, reduction):
    batch = make(device)
    torch.use_deterministic_algorithms(True)
    try:
        loss = batch.loss(reduction=reduction).sum()
        first, second = (torch.autograd.grad(loss, batch.input, retain_graph=True)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()
    assert_near(first, batch.expected(reduction="sum")[1])


@each_loss
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_alone_keeps_no_graph(device, make, mode):
    batch = make(device)
    with mode():
        loss = batch.loss()
    assert not loss.requires_grad
    assert_near(loss, batch.expected()[0])


@each_loss
def test_changing_a_saved_tensor_is_noticed(device, make):
    batch = make(device)
    loss = batch.loss(reduction="none").sum()
    batch.labels[0].fill_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_loss
@each_reduction
def test_higher_and_forward_derivatives_are_refused(device, make, reduction):
    batch = make(device)
    (gradient,) = torch.autograd.grad(batch.loss(reduction=reduction).sum(), batch.input, create_graph=True)
    assert_near(gradient, batch.expected(reduction=reduction)[1])
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        batch.loss(torch.autograd.forward_ad.make_dual(batch.input.detach(), gradient.detach()))


@each_loss
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, make, reentrant):
    batch = make(device)
    checkpoint(batch.loss, batch.input, use_reentrant=reentrant).backward()
    assert_near(batch.input.grad, batch.expected()[1])


@each_loss
def test_function_transforms(device, make):
    batch = make(device)
    gradients = torch.vmap(torch.func.grad(batch.loss))(batch.input.detach().expand(2, *batch.input.shape))
    assert_near(gradients[1], batch.expected()[1])


@each_loss
def test_a_loss_scaler_saves_gradients_that_float16_would_lose(device, make):
    batch = make(device)
    weight = torch.eye(batch.input.shape[-1], device=device, requires_grad=True)
    scaler, optimizer = torch.GradScaler(device, init_scale=2.0**32), torch.optim.SGD([weight], lr=1.0)
    with torch.autocast(device, torch.float16):
        scores = batch.input.detach() @ weight
        loss = batch.loss(scores)
    assert (scores.dtype, loss.dtype) == (torch.float16, torch.float32)
    scaler.scale(loss * 2.0**-30).backward()
    scaler.unscale_(optimizer)
    expected = batch.input.detach().cpu().double().flatten(0, -2).T @ batch.with_input(scores).expected()[1].flatten(
        0, -2
    )
    assert_near(weight.grad * 2.0**30, expected, 5e-3)


@each_loss
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiling_makes_one_graph_for_every_shape(device, make, backend):
    torch.compiler.reset()
    ours = make(device).ours
    compiled = torch.compile(lambda *arguments: ours(*arguments) + 0, fullgraph=True, dynamic=True, backend=backend)
    for size in 3, 4:
        batch = make(device, batch=size)
        with torch.compiler.set_stance("default" if size == 3 else "fail_on_recompile"):
            assert_matches(batch, compiled(batch.input, *batch.labels))


def test_compiling_takes_modules_lists_and_the_patch(device):
    torch.compiler.reset()
    for batch in ctc(device), ctc(device):
        lists = batch.labels[0], *(it.tolist() for it in batch.labels[1:])
        assert_matches(
            batch, torch.compile(losshead.CTCLoss(), fullgraph=True, backend="aot_eager")(batch.input, *lists)
        )
    tokens = entropy(device, torch.bfloat16)
    with losshead.patch():
        loss = torch.compile(torch.nn.CrossEntropyLoss(), fullgraph=True, backend="aot_eager")(
            tokens.input, *tokens.labels
        )
    assert_matches(tokens, loss, 8e-3)
    # torch has no bfloat16 CTC, and no narrow targets.
    batch, row = ctc(device, torch.bfloat16), margin(device)
    with losshead.patch():
        loss = torch.compile(torch.nn.CTCLoss(), fullgraph=True, backend="aot_eager")(batch.input, *batch.labels)
        narrow = torch.compile(lambda *it: row.theirs(*it), fullgraph=True, backend="aot_eager")
        assert_matches(row, narrow(row.input, row.labels[0][:, :3]))
    assert_matches(batch, loss, 8e-3)


def test_meta_tensors_get_shapes():
    batch = ctc("meta")
    loss = batch.loss(reduction="none")
    with pytest.raises(losshead.InputError, match="`target`: got a meta tensor"):
        margin("meta").loss(torch.zeros(3, 9))
    assert loss.shape == (3,) and torch.autograd.grad(loss.sum(), batch.input)[0].shape == batch.input.shape


@each_loss
@pytest.mark.parametrize("factors", [(3, 1, 5), (1, 3, 1)])
def test_only_the_last_backward_may_scale_the_saved_gradient_in_place(device, make, factors):
    batch = make(device)
    (expected,), loss = torch.autograd.grad(batch.loss(), batch.input), batch.loss()
    found = [
        torch.autograd.grad(loss * factor, batch.input, retain_graph=turn < 2)[0] for turn, factor in enumerate(factors)
    ]
    for gradient, factor in zip(found, factors, strict=True):
        torch.testing.assert_close(gradient, expected * factor)


def test_a_narrow_gradient_is_scaled_before_rounding_whether_or_not_forward_holds_it(device):
    for rows in 8, 4200 if device == "cuda" else 70:
        input = torch.zeros(rows, 1024, device=device, dtype=torch.float16, requires_grad=True)
        loss = losshead.cross_entropy(input, torch.zeros(rows, dtype=torch.int64, device=device))
        assert any(it is not None and it.dtype == torch.float32 for it in loss.grad_fn.saved_tensors) == (rows == 8)
        (gradient,) = torch.autograd.grad(loss * rows * 3, input)
        assert gradient.dtype == torch.float16 and gradient[:, 1:].unique().tolist() == [3 / 1024]


@each_loss
@pytest.mark.parametrize("change", [lambda it: torch.stack([it, it], -1)[..., 0], torch.Tensor.double])
def test_a_hook_may_give_saved_tensors_other_strides_or_types(device, make, change):
    batch = make(device)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, change):
        loss = batch.loss()
    assert_near(torch.autograd.grad(loss * 2, batch.input)[0] / 2, batch.expected()[1])
