"""The fused heads, against torch's linear layer and loss in float64."""

from dataclasses import dataclass

import batches
import losshead
import pytest
import torch
import torch.nn.functional as F
from batches import assert_near, each_reduction
from conftest import NEEDS_GPU
from torch.utils.checkpoint import checkpoint


@dataclass
class Head:
    ours: callable
    unfused: callable
    tensors: list
    labels: tuple

    def loss(self, *tensors, **options):
        input, weight, bias = tensors or self.tensors
        return self.ours(input, weight, *self.labels, linear_bias=bias, **options)

    def results(self, loss, upstream=None):
        return [loss, *torch.autograd.grad(loss, self.tensors, upstream)]

    def expected(self, upstream=None, **options):
        exact = [it.detach().cpu().double().requires_grad_() for it in self.tensors]
        loss = self.unfused(F.linear(*exact), *(it.cpu() for it in self.labels), **options)
        return [loss, *torch.autograd.grad(loss, exact, None if upstream is None else upstream.to(loss))]


def leaves(device, dtype, rows, hidden, classes):
    shapes = (*rows, hidden), (classes, hidden), (classes,)
    return [
        (torch.randn(it) * scale).to(device, dtype).requires_grad_()
        for it, scale in zip(shapes, (1, hidden**-0.5, 1), strict=True)
    ]


def speech(device, dtype=torch.float32, batch=3, hidden=8, classes=7):
    def unfused(logits, *labels, **options):
        return F.ctc_loss(logits.log_softmax(2), *labels, **options)

    labels = batches.ctc(device, batch=batch, classes=classes).labels
    return Head(losshead.linear_ctc_loss, unfused, leaves(device, dtype, (20, batch), hidden, classes), labels)


def text(device, dtype=torch.float32, batch=3, hidden=8, classes=7):
    def unfused(logits, *labels, **options):
        return F.cross_entropy(logits.mT, *labels, **options)

    target = torch.randint(classes, (batch, 20)).masked_fill(torch.rand(batch, 20) < 0.3, -100).to(device)
    return Head(losshead.linear_cross_entropy, unfused, leaves(device, dtype, (batch, 20), hidden, classes), (target,))


each_head = pytest.mark.parametrize("make", [speech, text])


def assert_all_near(found, expected, bound=1e-5):
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, bound)


def error(found, expected):
    return ((found.cpu().double() - expected).norm() / expected.norm()).item()


@each_head
@each_reduction
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-10), (torch.float32, 2e-5)])
def test_results_are_those_of_the_unfused_pair(device, make, reduction, dtype, bound):
    head = make(device, dtype)
    loss = head.loss(reduction=reduction)
    loss *= 1
    upstream = torch.randn_like(loss)
    first = torch.autograd.grad(loss, head.tensors, upstream, retain_graph=True)
    assert_all_near([loss, *first], head.expected(upstream, reduction=reduction), bound)
    assert all(map(torch.equal, first, head.results(loss, upstream)[1:]))
    assert all(map(torch.equal, first, head.results(head.loss(reduction=reduction), upstream)[1:]))


@each_head
@each_reduction
def test_bfloat16_is_as_exact_as_unfused_torch(device, make, reduction):
    """Given float32 logits, torch's loss rounds the values that we do. Only its order of sums differs."""
    head = make(device, torch.bfloat16, batch=32, hidden=64, classes=1001)
    theirs = head.unfused(F.linear(*head.tensors).float(), *head.labels, reduction=reduction)
    upstream = torch.rand_like(theirs) + 0.5 if reduction == "none" else torch.full_like(theirs, 4)
    results = head.results(head.loss(reduction=reduction), upstream), head.results(theirs, upstream)
    for ours, unfused, exact in list(zip(*results, head.expected(upstream, reduction=reduction), strict=True))[1:]:
        assert ours.dtype == torch.bfloat16 and error(ours, exact) <= 1.01 * error(unfused, exact)


@each_head
@each_reduction
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_master_weights_under_autocast_and_a_loss_scaler(device, make, reduction, dtype, bound):
    head = make(device, hidden=16, classes=300)
    scaler, optimizer = torch.GradScaler(device, init_scale=2.0**24), torch.optim.SGD(head.tensors, lr=1.0)
    with torch.autocast(device, dtype):
        loss = head.loss(reduction=reduction)
    scaler.scale(loss.sum()).backward()
    scaler.unscale_(optimizer)
    for tensor, exact in zip(head.tensors, head.expected(torch.ones_like(loss), reduction=reduction)[1:], strict=True):
        assert 1e-5 < error(tensor.grad, exact) < bound


@each_head
@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_a_frozen_tensor_gets_no_gradient(device, make, frozen):
    head = make(device)
    expected, _ = head.expected()[1:], head.tensors[frozen].requires_grad_(False)
    loss = head.loss()
    assert len(loss.grad_fn.saved_tensors) == 2
    loss.backward()
    for index in {0, 1, 2} - {frozen}:
        assert_near(head.tensors[index].grad, expected[index])


@each_head
def test_strides_limits_checkpoints_and_no_grad(device, make):
    head = make(device, batch=40, classes=300)
    head.tensors[:2] = [
        it.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_() for it in head.tensors[:2]
    ]
    with losshead.prefer(workspace_limit=1 << 20):
        assert_all_near(head.results(checkpoint(head.loss, *head.tensors, use_reentrant=False)), head.expected())
    with torch.no_grad():
        loss = head.loss()
    assert_near(loss, head.expected()[0])
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(head.loss(), head.tensors, create_graph=True)


@each_head
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_heads_compile(device, make, reduction):
    torch.compiler.reset()
    head = make(device)
    loss = torch.compile(lambda *it: head.loss(*it, reduction=reduction) + 0, fullgraph=True)(*head.tensors)
    upstream = torch.randn_like(loss)
    assert_all_near(head.results(loss, upstream), head.expected(upstream, reduction=reduction))


@NEEDS_GPU
@each_head
def test_a_cuda_graph_replays_with_other_rows_dropped(make):
    head, fresh, graph = make("cuda"), make("cuda"), torch.cuda.CUDAGraph()
    head.ours(*(it.detach() for it in head.tensors[:2]), *head.labels)
    with torch.cuda.graph(graph):
        found = head.results(head.loss())
    for old, new in zip((*head.tensors, *head.labels), (*fresh.tensors, *fresh.labels), strict=True):
        old.detach().copy_(new)
    graph.replay()
    assert_all_near(found, fresh.expected())


def test_options_and_modules_agree_with_the_separate_loss(device):
    options = dict(weight=torch.rand(7, device=device), label_smoothing=0.1, z_loss=0.01, softcap=2.0, ignore_index=3)
    module, head = losshead.LinearCrossEntropyLoss(8, 7, bias=True, device=device, **options), text(device)
    input, target = head.tensors[0], head.labels[0].abs() % 7
    assert_near(module(input, target), losshead.CrossEntropyLoss(**options)(module.linear(input).mT, target))
    options, head = dict(blank=6, reduction="sum", zero_infinity=True), speech(device, classes=6)
    module, (targets, frames, labels) = losshead.LinearCTCLoss(8, 7, device=device, **options), head.labels
    one = head.tensors[0][:, 0], targets[:1], frames[0], labels[0]
    assert_near(module(*one), losshead.ctc_loss(module.linear(one[0]), *one[1:], **options, input_kind="logits"))


@each_head
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_empty_batch_has_zero_gradients(device, make, dtype):
    head = make(device, dtype, batch=0)
    assert not any(it.any() for it in head.results(head.loss(reduction="none").sum()))


def test_backward_keeps_the_workspace_limit_of_forward():
    head = text("cpu", batch=200, classes=2000)
    with losshead.prefer(workspace_limit=1 << 20):
        loss = head.loss(reduction="none").sum()
    with torch.profiler.profile(profile_memory=True) as trace:
        loss.backward()
    assert 1 << 19 < max(event.cpu_memory_usage for event in trace.events()) <= 1 << 20


def test_an_exported_head_refuses_to_train():
    head = text("cpu")
    arguments = head.tensors[0].detach(), *head.labels
    loss = torch.export.export(losshead.LinearCrossEntropyLoss(8, 7), arguments).module()(*arguments)
    with pytest.raises(RuntimeError, match="once it is exported"):
        loss.backward()


def test_every_token_ignored_follows_torch(device):
    head = text(device)
    head.labels[0].fill_(-100)
    loss, *gradients = head.results(head.loss())
    assert loss.isnan() and head.expected()[0].isnan() and not any(it.any() for it in gradients)


def test_wrong_layers_are_named(device):
    head = text(device)
    input, weight, bias = head.tensors
    for tensors, words in [
        ((input, weight.T, None), r"`linear_weight`: got shape \[8, 7\]"),
        ((input, weight.double(), None), "`linear_weight`: got type f64, expected f32"),
        ((input, weight, bias[1:]), r"`linear_bias`: got shape \[6\]"),
        ((input, None, None), "`linear_weight`: got NoneType"),
        ((input[1:], weight, None), r"`target`: got shape \[3, 20\], expected shape \[2, 20\]"),
    ]:
        with pytest.raises(losshead.InputError, match=words):
            head.loss(*tensors)
