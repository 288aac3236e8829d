"""Attention over histories, and the tables that they share."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu.pooled_lookup import PooledSparseLookup
from dlrm_pipeline.features.histories.column import histories_of
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model.devices import CPU
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.world import World
from tests.backends.rank_checks import EXACT, assert_same_run, run_on_ranks, train_each
from tests.support import MODELS, SMALL, Interrupting, accelerated, assert_same_weights

ITEMS, BRANDS, LENGTH = 400, 20, 5


def purchases(rows, seed=0, items=ITEMS):
    """A click is an item of the same brand as the newest one in the history. No column tells it alone."""
    random = np.random.default_rng(seed)
    histories = [random.integers(0, items, random.integers(0, LENGTH + 3)) for _ in range(rows)]
    item, label = random.integers(0, items, rows), random.integers(0, 2, rows)
    newest = np.array([history[-1] if len(history) else 0 for history in histories])
    item = np.where(label, item - item % BRANDS + newest % BRANDS, item)
    return pd.DataFrame(
        {
            "label": label,
            "seen": ["|".join(f"i{one}" for one in history) for history in histories],
            "price": random.random(rows),
            "item": [f"i{one}" for one in item],
            "site": random.choice(["a", "b", "c"], rows),
            "liked": [f"i{one}" for one in random.integers(0, items, rows)],
        }
    )


def options(folder):
    numbers = range(2 * ITEMS)
    tags = ["|".join(f"t{(number + tag) % 7}" for tag in range(number % 4)) for number in numbers]
    table = {"item": [f"i{number}" for number in numbers], "brand": [f"b{n % BRANDS}" for n in numbers], "tags": tags}
    pd.DataFrame(table).to_csv(folder / "items.csv", index=False)
    histories = [f"seen=item:{LENGTH}", "liked=item:1"]
    return {"history": histories, "join": f"{folder / 'items.csv'}:item", "list": "tags:3", "quiet": True}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    return dp.preprocess(purchases(4000), folder / "data", **options(folder))


@pytest.fixture(scope="module")
def shop_run(shop):
    return dp.train(shop, shop.path.parent / "run", **SMALL | {"embedding_dim": 16})


def logits_by_the_formula(model, dense, sparse):
    """For a model whose body gives 0, one row and one item at a time."""
    columns, (group,) = model.encoder.schema.arrays["sparse"].columns, model.embeddings.groups
    tables = {table.name: group.weight[group.spans[table]] for table in group.tables}

    def vector(row, prefix, name, position):
        item, brand = row[columns[name]][position], row[columns[f"{prefix}brand"]][position]
        tags = row[columns[f"{prefix}tags"]][3 * position : 3 * position + 3]
        tags = tags[tags > 0] if tags.any() else tags[:1]
        return tables["item"][item] + tables["brand"][brand] + tables["tags"][tags].mean(0)

    def term(row, name, attention):
        count = int((row[columns[name]] > 0).sum())
        matches = [vector(row, f"{name}.", name, position) @ vector(row, "", "item", 0) for position in range(count)]
        odds = [
            (match * (1 + 5 * attention.sharpness) + 5 * attention.recency[age]).exp() / (1 + age) ** 0.5
            for age, match in zip(reversed(range(count)), matches, strict=True)
        ]
        total = sum(odds) + (5 * attention.no_item).exp()
        return (
            sum(one * match for one, match in zip(odds, matches, strict=True))
            / total
            * (1 + 5 * attention.match_weights)
        )

    names = [history.items.name for history in histories_of(model.encoder.schema)]
    attentions = list(zip(names, model.part("histories").attentions, strict=True))
    return torch.cat([sum(term(row, *attention) for attention in attentions) for row in sparse])


@torch.no_grad()
def test_the_attention_follows_its_formula(shop):
    model, (dense, sparse, _) = dp.DLRM(shop, embedding_dim=6), shop.train[:40]
    torch.manual_seed(0)
    for parameter in (*model.part("histories").parameters(), *model.embeddings.parameters()):
        parameter.uniform_(-0.3, 0.3)
    for parameter in model.body.top.layers[-1].parameters():
        parameter.zero_()
    dense, sparse = torch.as_tensor(dense), torch.as_tensor(sparse).long()
    torch.testing.assert_close(model(dense, sparse), logits_by_the_formula(model, dense, sparse))
    assert [table.name for table in model.architecture.tables][:-1] == ["item", "site", "brand", "tags"]


def test_it_learns_from_the_newest_item_and_carries_over_to_new_items(shop_run):
    assert shop_run.metrics["test"]["auc"] > 0.85
    rows = purchases(500, seed=1, items=2 * ITEMS)
    rows = rows[rows.item.str[1:].astype(int) >= ITEMS]
    assert dp.evaluate(shop_run, rows, quiet=True)["auc"] > 0.8
    backwards = rows.assign(seen=["|".join(seen.split("|")[-LENGTH:][::-1]) for seen in rows.seen])
    assert dp.evaluate(shop_run, backwards, quiet=True)["auc"] < dp.evaluate(shop_run, rows, quiet=True)["auc"] - 0.03


def make_step(data, table_optimizer, **shape):
    model = dp.DLRM(data, top_mlp="9", embedding_dim=19, **shape)
    training = {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 300, "table_optimizer": table_optimizer}
    model.architecture = dataclasses.replace(
        model.architecture, recipe=dataclasses.replace(model.architecture.recipe, **training)
    )
    step = Step(model, World(CPU), data)
    step.set_rates(1.0)
    return step


@pytest.mark.parametrize(
    ("table_optimizer", "shape", "pools"),
    [
        ("adagrad", {"click_statistics": 2}, True),
        ("sgd", {"max_ids": 50, "min_count": 9, "numeric_buckets": 0}, True),
        ("adagrad", {"qr_above": 15}, False),
    ],
)
def test_the_fast_step_equals_the_plain_one(shop, table_optimizer, shape, pools):
    plain, fast = (make_step(shop, table_optimizer, **shape) for _ in range(2))
    take_step = accelerated(fast)
    assert isinstance(fast.lookup, PooledSparseLookup) == pools
    for rows in (slice(7, 138), slice(300), slice(200, 500), slice(5, 6)):
        batch = to_tensors(shop.train[rows].arrays)
        torch.testing.assert_close(take_step(batch), plain(batch))
    torch.testing.assert_close(fast.model.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=1e-4)
    np.testing.assert_allclose(*(step.scorer.score_arrays(shop.val[:99].arrays) for step in (fast, plain)), atol=1e-5)


def test_a_quotient_table_serves_the_history_as_it_serves_the_candidate(shop):
    model, columns = dp.DLRM(shop, qr_above=15, numeric_buckets=0), shop.schema.arrays["sparse"].columns
    sparse = torch.as_tensor(shop.train[:20][1]).long()
    for name in ("", ".brand", ".tags"):
        sparse[:, columns[f"liked{name}"]] = sparse[:, columns[name[1:] or "item"]]
    (lookup,) = model.plain_lookups()
    rows = lookup(model.table_indices({"sparse": sparse}))
    vectors = model.embeddings.combine(rows, sparse, model.parts)
    torch.testing.assert_close(vectors[:, -1], vectors[:, 0] + vectors[:, 2] + vectors[:, 3])


@pytest.mark.parametrize("name", MODELS)
def test_every_model_takes_a_step_without_reading_back(prepare, tmp_path, name):
    meta = torch.device("meta")
    data = prepare(purchases(200), target="price", **options(tmp_path))
    step = Step(Network(dp.DLRM(data, model=name).architecture, Placement(meta)), World(meta), data)
    assert step(to_device(to_tensors(data.train[:64].arrays, torch.int32), meta)).is_meta


@torch.no_grad()
def test_an_ensemble_on_hashed_ids_is_scored_as_autograd_would(prepare, fit, tmp_path):
    data = prepare(purchases(600), hash_size=90, **options(tmp_path))
    run, batch = fit(data, members=2, max_ids=60, epochs=1), data.test[:]
    expected = run.model(*(torch.as_tensor(array) for array in tuple(batch)[:2])).sigmoid()
    np.testing.assert_allclose(run.score_arrays(batch.arrays), expected, atol=1e-5)


def test_an_interrupted_run_resumes_to_the_same_weights(shop, tmp_path):
    short = SMALL | {"epochs": 1}
    whole = dp.train(shop, tmp_path / "whole", interaction=Interrupting(), **short)
    with pytest.raises(KeyboardInterrupt):
        dp.train(shop, tmp_path / "run", interaction=Interrupting(at=9), **short)
    assert_same_weights(dp.train(shop, tmp_path / "run", interaction=Interrupting(), resume=True, **short), whole)


def test_a_run_on_extended_data_starts_as_the_earlier_one(shop, shop_run, prepare, tmp_path):
    later, rows = prepare(purchases(500, seed=3, items=2 * ITEMS), extend=shop), purchases(80, seed=4, items=2 * ITEMS)
    still = {"max_steps": 1, "learning_rate": 1e-12, "table_learning_rate": 1e-12, "no_report": True, "quiet": True}
    run = dp.train(later, tmp_path / "run", init_from=shop_run, unseen_ids="initial", **still)  # The mean would move.
    assert later.encoder.table_sizes != shop.encoder.table_sizes
    np.testing.assert_allclose(run.predict(rows), shop_run.predict(rows), atol=1e-5)


def test_two_ranks_agree_with_one_process(shop, tmp_path):
    short = SMALL | EXACT | {"max_steps": 4, "shard_above": 15, "split_rows_above": 100}
    run_on_ranks(2, False, train_each, shop.path, tmp_path, {"together": short})
    assert_same_run(dp.load(tmp_path / "together"), dp.train(shop, tmp_path / "alone", **short))
