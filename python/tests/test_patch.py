import losshead
import pytest
import torch
from batches import assert_matches, ctc, each_loss, each_reduction, margin
from torch.nn.functional import ctc_loss as imported_before


def is_ours(loss):
    return loss.grad_fn.name() in ("_EarlyBackward", "_LateBackward")


@each_loss
@each_reduction
def test_functions_are_rerouted_within_the_block(device, make, reduction):
    batch = make(device)
    with losshead.patch():
        loss = batch.theirs(batch.input, *batch.labels, reduction=reduction)
    assert is_ours(loss) and not is_ours(batch.theirs(batch.input, *batch.labels))
    assert_matches(batch, loss, reduction=reduction)


def test_modules_and_imported_names_are_rerouted_until_undone():
    speech, row = ctc("cpu"), margin("cpu")
    calls = (torch.nn.CTCLoss(), speech), (imported_before, speech), (torch.nn.MultiLabelMarginLoss(), row)

    def routes():
        return {is_ours(call(batch.input, *batch.labels)) for call, batch in calls}

    outer = losshead.patch()
    with pytest.raises(KeyError), losshead.patch():
        raise KeyError
    assert routes() == {True}
    outer.undo()
    assert routes() == {False}
    with losshead.patch():
        outer.undo()
        assert routes() == {True}


def test_other_devices_stay_with_torch():
    row = margin("meta")
    with losshead.patch():
        assert row.theirs(row.input, *row.labels).grad_fn.name() == "MultilabelMarginLossBackward0"
