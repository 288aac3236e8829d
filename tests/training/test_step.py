"""The trainer's step against a user's own loop with torch.optim."""

import dataclasses

import pandas as pd
import pytest
import safetensors.torch
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu.updates import NumbaRowOptimizer
from dlrm_pipeline.options.presets import PRESETS
from dlrm_pipeline.training.optimizers import RowOptimizer
from tests.support import AS_READ, assert_same_weights, own_log

SHAPE = {"embedding_dim": 8, "bottom_mlp": "16", "top_mlp": "32"}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("kind", "rate", "dense", "table_kind", "tables"),
    [
        ("sgd", 0.1, torch.optim.SGD, "sgd", lambda weights: torch.optim.SGD(weights, 0.02)),
        ("adamw", 0.001, torch.optim.AdamW, "adam", lambda weights: torch.optim.Adam(weights, 0.02, weight_decay=0.01)),
        ("adagrad", 0.001, torch.optim.Adagrad, "sgd", lambda weights: torch.optim.SGD(weights, 0.02)),
    ],
)
def test_steps_equal_a_plain_loop(prepare, fit, plain, kind, rate, dense, table_kind, tables):
    # The trainer also sets the vectors of unseen ids and times, which no optimizer does.
    data = prepare(own_log(500), weight="w", ignore="when", split="100/0/0")
    options = {
        "optimizer": kind,
        "learning_rate": rate,
        "weight_decay": 0.05,
        "table_optimizer": table_kind,
        "table_learning_rate": 0.02,
    }
    run = fit(
        data,
        schedule="constant",
        warmup_steps=0,
        unseen_ids="initial",
        plain=plain,
        table_l2=0.01 if table_kind == "adam" else None,
        **options,
    )
    model = dp.DLRM(data, **SHAPE)
    weights = list(model.embeddings.parameters())
    others = [parameter for name, parameter in model.named_parameters() if not name.startswith("embeddings")]
    optimizers, loader = ([dense(others, rate, weight_decay=0.05), tables(weights)], dp.make_loader(data.train, 128))
    for batch in [*loader, *loader]:
        model.zero_grad()
        losses = torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label, reduction="none")
        ((losses * batch.weight).sum() / batch.weight.sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("width", [1, 16, 21])
def test_row_wise_adagrad_adds_repeated_ids_first_and_leaves_other_rows(fast, width):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(50, width, generator=generator)
    recipe = dataclasses.replace(PRESETS["dlrm-kaggle"], table_optimizer="adagrad", batch_size=3, table_l2=0.2)
    expected, squares = weight.clone(), torch.ones(50)
    optimizer = (NumbaRowOptimizer if fast else RowOptimizer)(weight, recipe)
    optimizer.rate.fill_(0.1)
    idle_steps = torch.full((50,), torch.nan)
    for _ in range(6):
        rows, gradient = (
            torch.randint(10, 30, (25,), generator=generator),
            torch.randn(25, width, generator=generator),
        )
        optimizer.update(rows, gradient)
        uses, idle_steps = torch.nn.functional.one_hot(rows, 50).float().T, idle_steps + 1
        dense = 3 * (uses @ gradient + 0.2 * expected * (idle_steps.nan_to_num() * uses.any(1)).unsqueeze(1))
        squares += dense.square().mean(1)
        expected -= 0.1 * dense / squares.sqrt().unsqueeze(1)
        idle_steps[rows] = 0
    torch.testing.assert_close((weight, optimizer.state["squares"]), (expected, squares))


def test_weight_two_equals_the_row_twice(prepare, fit):
    frame = own_log(200)[["ad_id", "site", "w", "clicked"]]
    repeated = frame.loc[frame.index.repeat(frame.w)].drop(columns="w")
    options = {"min_count": None, "hash_size": 50, "split": None}
    weighted, twice = (
        prepare(rows, val=rows, **AS_READ | options | more) for rows, more in ((frame, {"weight": "w"}), (repeated, {}))
    )
    first, second = (
        fit(data, batch_size=1000, epochs=5, init="reference", optimizer="sgd", warmup_steps=0, table_optimizer="sgd")
        for data in (weighted, twice)
    )
    assert_same_weights(first, second, 1e-5)
    assert pd.Series(first.metrics["val"]).drop("rows").to_dict() == pytest.approx(
        pd.Series(second.metrics["val"]).drop("rows").to_dict(), abs=1e-5
    )


def test_tables_in_host_memory_train_to_the_same_weights(data, fit, capsys):
    apart = fit(data, host_tables_above=60, max_steps=20, quiet=False)
    assert "Tables in host memory" in capsys.readouterr().out
    assert_same_weights(apart, fit(data, max_steps=20), 1e-6)


def test_bf16_stays_close_to_float32(own_data, own_run, fit):
    from dlrm_pipeline.model.devices import CPU, supports_bf16

    if not supports_bf16(CPU):
        with pytest.raises(dp.PipelineError, match="no bf16"):
            fit(own_data, precision="bf16")
        return
    assert (
        0 < abs(fit(own_data, precision="bf16").metrics["val"]["logloss"] - own_run.metrics["val"]["logloss"]) < 0.003
    )


def test_a_short_last_batch_counts_for_its_own_rows_in_adagrad(prepare, fit):
    def largest_accumulator(rows, batch_size):
        run = fit(
            prepare(own_log(401)[:rows], **AS_READ), batch_size=batch_size, epochs=1, init="reference", table_l2=0
        )
        tables = map(safetensors.torch.load_file, run.path.glob("*/table-*"))
        return max(value.max() for table in tables for name, value in table.items() if name.endswith("/squares")) - 1

    whole = largest_accumulator(400, 400)
    assert largest_accumulator(401, 400) < 1.5 * whole and largest_accumulator(400, 4000) == whole


def test_batch_norm_takes_a_last_batch_of_one_row(prepare, fit):
    def normalized(count, width):
        return torch.nn.Sequential(torch.nn.Flatten(1), torch.nn.BatchNorm1d(count * width))

    run = fit(prepare(own_log(257), split="100/0/0"), interaction=normalized)
    assert run.metrics["train"]["steps"] == 6 and run.model.body.interaction[1].num_batches_tracked == 4
