"""Narrow tables, and their projection to the common width."""

from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.world import World
from tests.backends.rank_checks import run_on_ranks, train_each
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import SMALL, assert_same_weights, own_log

NARROW = {"narrow": "user_id:4,ad_id:2,tags:2"}


def widths(model):
    return {table.name: table.width for table in model.architecture.tables}


def ids(**counts):
    rows = np.arange(max(counts.values()))
    return pd.DataFrame({"label": rows // 3 % 2, **{name: rows % count for name, count in counts.items()}})


@pytest.mark.filterwarnings("ignore::dlrm_pipeline.errors.PipelineWarning")
def test_larger_tables_are_narrower_and_keep_their_width_as_they_grow(prepare, fit):
    options = {"categorical": "few,some,many", "min_count": 1, "split": "100/0/0"}
    data = prepare(ids(few=600, some=700, many=7000), **options)
    run = fit(data, mixed_widths=True, max_steps=3, embedding_dim=16, min_count=1)
    assert widths(run.model) == {"few": 16, "some": 8, "many": 4}
    assert sum(table.numel() for table in run.model.embeddings.parameters()) == 602 * 16 + 702 * 8 + 7002 * 4
    grown = prepare(ids(few=7000, some=7000, many=7000), extend=data, split="100/0/0")
    rates = {"learning_rate": 1e-12, "table_learning_rate": 1e-12}
    continued, rows = fit(grown, init_from=run, max_steps=1, embedding_dim=None, **rates), ids(few=9, some=9, many=90)
    assert widths(continued.model) == widths(run.model)
    np.testing.assert_allclose(continued.predict(rows), run.predict(rows), atol=1e-6)


def test_it_equals_a_model_whose_tables_hold_the_projected_rows(own_data):
    narrow, full, batch = dp.DLRM(own_data, **NARROW), dp.DLRM(own_data), dp.collate(own_data.train[:100])
    matrices, (group,) = iter(narrow.widening.matrices), full.embeddings.groups
    rows = {table: its_group.weight[its_group.spans[table]] for table, its_group in narrow.embeddings.local_tables()}
    with torch.no_grad():
        for table, whole in zip(narrow.architecture.tables, full.architecture.tables, strict=True):
            projection = next(matrices) if table.width < whole.width else torch.eye(whole.width)
            group.weight[group.spans[whole]] = rows[table].normal_() @ projection
    torch.testing.assert_close(narrow(batch), full(batch), atol=1e-4, rtol=1e-4)


def test_it_learns_resumes_shards_and_exports(own_data, tmp_path):
    options, rows = SMALL | NARROW | {"epochs": 3}, own_log(99, seed=3)
    run = dp.train(own_data, tmp_path / "run", **options)
    assert run.metrics["test"]["auc"] > 0.7
    with redirect_stdout(InterruptAfterOneEpoch()), pytest.raises(KeyboardInterrupt):
        dp.train(own_data, tmp_path / "resumed", **options | {"quiet": False})
    assert_same_weights(dp.train(None, tmp_path / "resumed", resume=True, quiet=True, no_report=True), run)
    sharded = {"ranks": options | {"shard_above": 15, "split_rows_above": 40}}
    run_on_ranks(2, False, train_each, own_data.path, tmp_path, sharded)
    np.testing.assert_allclose(dp.load(tmp_path / "ranks").predict(rows), run.predict(rows), atol=1e-3)
    exported = dp.export(run.path, tmp_path / "export", int8=True, quiet=True)
    np.testing.assert_allclose(exported.predict(rows), run.predict(rows), atol=5e-3)


def test_a_step_reads_nothing_back(own_data):
    device = torch.device("meta")
    step = Step(Network(dp.DLRM(own_data, **NARROW).architecture, Placement(device)), World(device), own_data)
    assert step(to_device(to_tensors(own_data.train[:64].arrays, torch.int32), device)).is_meta


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"narrow": "user:2"}, "cannot take 'user'.*user_id"),
        ({"narrow": "user_id:2", "qr_above": 30}, "cannot take 'user_id'"),
        ({"narrow": "user_id"}, "whole numbers above 0"),
        ({"narrow": "user_id:0"}, "whole numbers above 0"),
        ({"narrow": "user_id:2", "mixed_widths": True}, "Pass one of the two"),
    ],
)
def test_mistakes_are_named(own_data, options, message):
    with pytest.raises(dp.PipelineError, match=message):
        dp.DLRM(own_data, **options)


def test_it_warns_if_no_table_is_large(own_data):
    with pytest.warns(UserWarning, match="--mixed-widths changes nothing"):
        dp.DLRM(own_data, mixed_widths=True)
