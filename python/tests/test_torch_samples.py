"""The sample inputs of torch's own tests."""

import losshead
import pytest
import torch
from batches import assert_near
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

FUNCTIONS = {
    f"nn.functional.{it.__name__}": it
    for it in (losshead.ctc_loss, losshead.multilabel_margin_loss, losshead.cross_entropy)
}
MODULES = {
    torch.nn.CTCLoss: losshead.CTCLoss,
    torch.nn.MultiLabelMarginLoss: losshead.MultiLabelMarginLoss,
    torch.nn.CrossEntropyLoss: losshead.CrossEntropyLoss,
}
OPERATORS = [it for it in op_db if it.name in FUNCTIONS]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_same(ours, theirs, input, target, *arguments, **options):
    if target.is_floating_point() and target.shape == input.shape:
        with pytest.raises(losshead.InputError, match="probabilities"):
            ours(input, target, *arguments, **options)
        return
    input, exact = input.detach().requires_grad_(), input.detach().double().requires_grad_()
    widened = {name: it.double() if isinstance(it, torch.Tensor) else it for name, it in options.items()}
    found, expected = ours(input, target, *arguments, **options), theirs(exact, target, *arguments, **widened)
    assert_near(found.nan_to_num(-1), expected.nan_to_num(-1))
    assert_near(torch.autograd.grad(found.sum(), input)[0], torch.autograd.grad(expected.sum(), exact)[0])


@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operator_samples(device, dtype, name):
    (operator,) = (it for it in OPERATORS if it.name == name)
    samples = list(operator.reference_inputs(device, dtype))
    assert samples
    for sample in samples + [it.noncontiguous() for it in samples]:
        assert_same(FUNCTIONS[name], operator.op, sample.input, *sample.args, **sample.kwargs)


@each_dtype
@pytest.mark.parametrize("theirs", MODULES)
def test_module_samples(device, dtype, theirs):
    (module,) = (it for it in module_db if it.module_cls is theirs)
    samples = module.module_inputs_func(module, device=device, dtype=dtype, requires_grad=False, training=False)
    assert samples
    for sample in samples:
        both = (
            it(*sample.constructor_input.args, **sample.constructor_input.kwargs) for it in (MODULES[theirs], theirs)
        )
        ours, exact = both
        assert_same(ours, exact.double(), *sample.forward_input.args, **sample.forward_input.kwargs)
