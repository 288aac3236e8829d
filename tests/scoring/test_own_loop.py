"""A `DLRM` that was trained in the user's own loop."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import dlrm_pipeline as dp
from tests.support import Interrupting, own_log


def test_it_is_scored_evaluated_and_exported_and_left_as_it_was(own_data, tmp_path):
    model = dp.DLRM(own_data, interaction=Interrupting(), embedding_dim=8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in dp.make_loader(own_data.train, 128):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label).backward()
        optimizer.step()
    batch, rows = dp.collate(own_data.test[:]), own_log(3001)[2700:]
    expected = copy.deepcopy(model).eval()(batch).sigmoid().detach()
    np.testing.assert_allclose(dp.predict(model, rows), expected, atol=1e-6)
    np.testing.assert_allclose(dp.export(model, tmp_path / "model", quiet=True).predict(rows), expected, atol=1e-5)
    assert dp.evaluate(model)["auc"] == pytest.approx(roc_auc_score(batch.label, expected, sample_weight=batch.weight))
    assert all(module.training for module in model.modules())


def test_other_objects_are_refused_by_name(own_data):
    for call in (
        lambda: dp.evaluate(torch.nn.Linear(1, 1)),
        lambda: dp.predict(3, []),
        lambda: dp.compare(dp.DLRM(own_data), dp.DLRM(own_data)),
    ):
        with pytest.raises(dp.PipelineError, match=r"not a (Linear|int|DLRM)"):
            call()


@pytest.mark.parametrize("unknown", [-1, 22, 10**9])
def test_an_id_outside_its_table_is_read_as_rare(own_run, own_data, unknown):
    batch, column = dp.collate(own_data.test[:20]), 3
    assert own_data.encoder.table_sizes[column] == 22
    logits = [
        own_run.model(batch.dense, batch.sparse.index_fill(1, torch.tensor(column), id)) for id in (unknown, 1, 2)
    ]
    assert torch.equal(logits[0], logits[1]) and not torch.equal(logits[1], logits[2])
