"""Several labels and amounts: the loss against its formula, the fast paths against the loss, and whole runs."""

import math
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import Ensemble, Network
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.validation import Objective
from dlrm_pipeline.training.world import World
from tests.backends.rank_checks import run_on_ranks, train_each
from tests.backends.test_fused import assert_steps_agree, make_step
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import MODELS, ROOT, SMALL, assert_same_weights

ROLES = {
    "label": "click,buy,like",
    "target": "seconds,spend,profit",
    "given": "buy=click,spend=buy",
    "categorical": "site,ad",
    "quiet": True,
}


def means(site, ad):
    """The true mean of each outcome."""
    click = 0.1 + 0.1 * site
    buy = click * (0.2 + 0.15 * ad)
    like = 0.15 * ad + 0.3 * click  # It is likelier after a click, so down-sampling changes its rate.
    return np.stack([click, buy, like, 30.0 * (1 + ad) * (1 + click), buy * 50 * (1 + site), 400.0 * (site - 3)], 1)


def shop_log(rows, seed=0):
    """`seconds` is skewed, `profit` is mostly negative, and `buy` and `like` are often empty."""
    random = np.random.default_rng(seed)
    site, ad = random.integers(0, 4, (2, rows))
    click = random.random(rows) < 0.1 + 0.1 * site
    buy = click & (random.random(rows) < 0.2 + 0.15 * ad)
    unknown = click & (random.random(rows) < 0.4)
    outcomes = {
        "click": click.astype(int),
        "buy": np.where(unknown, np.nan, buy),
        "like": np.where(random.random(rows) < 0.3, np.nan, random.random(rows) < 0.15 * ad + 0.3 * click),
        "seconds": 30 * (1 + ad) * (1 + click) * random.lognormal(-0.5, 1, rows),
        "spend": np.where(unknown, np.nan, buy * 50 * (1 + site) * random.exponential(1, rows)),
        "profit": 400 * (site - 3) + random.normal(0, 300, rows),
    }
    return pd.DataFrame({"site": site, "ad": ad, "w": random.integers(1, 4, rows), **outcomes})


@pytest.fixture(scope="module")
def outcomes(shared):
    return dp.preprocess(shop_log(3001), shared / "outcomes", weight="w", keep_negatives=0.5, **ROLES)


def test_a_given_outcome_is_the_product_with_its_parent(outcomes):
    model, heads = dp.DLRM(outcomes), 3 * torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
    found, chances = model.predictions(model.outputs(heads)), heads.sigmoid()
    seconds, spend, profit = model.outputs.amounts.values()
    expected = [
        chances[:, 0],
        chances[:, 0] * chances[:, 1],
        chances[:, 2],
        seconds.center * heads[:, 3].exp(),
        chances[:, 0] * chances[:, 1] * spend.center * heads[:, 4].exp(),
        profit.center + profit.spread * heads[:, 5] / 2,
    ]
    torch.testing.assert_close(found, torch.stack(expected, 1), rtol=1e-4, atol=1e-6)


def test_the_loss_follows_its_formula_and_leaves_out_empty_cells(prepare):
    data = prepare(shop_log(500).drop(columns=["w", "buy", "spend", "seconds"]), label="click,like", target="profit")
    step, batch = make_step(data, {"task_weights": (1, 2, 0.5)}), to_tensors(data.train[:40].arrays)
    logits, total, deviation = (
        step.model(batch["dense"], batch["sparse"]),
        0,
        data.arrays["train"]["outcomes"][:, 1].std(),
    )
    for row, click, (like, profit) in zip(step.model.predictions(logits).tolist(), batch["labels"], batch["outcomes"]):  # noqa: B905
        total -= math.log(row[0] if click else 1 - row[0])
        total -= 0 if like.isnan() else 2 * math.log(row[1] if like else 1 - row[1])
        total += 0.5 * ((row[2] - profit) / deviation) ** 2 / 2
    assert batch["outcomes"].isnan().any()
    torch.testing.assert_close(step.loss(logits, batch), total / 40)


def test_the_fused_step_agrees_with_autograd(outcomes, prepare):
    assert_steps_agree(outcomes, 2, {"task_weights": (1, 2, 0.5, 0.3, 0.2, 0.1)}, init="small")
    assert_steps_agree(prepare(shop_log(800)[["site", "ad", "seconds"]], target="seconds"), init="small")


@pytest.mark.parametrize("model", MODELS)
def test_each_model_starts_near_the_means_and_gives_each_outcome_its_own_head(outcomes, model):
    network, batch = dp.DLRM(outcomes, model=model), dp.collate_outcomes(outcomes.val[:])
    logits = network(batch)
    assert logits.shape == batch.label.shape == (outcomes.rows["val"], 6)
    truth = means(*np.mgrid[:4, :4].reshape(2, -1)).mean(0)
    at_bias = network.predictions(network.outputs(network.body.output_bias[None]))[0]
    np.testing.assert_allclose(at_bias.detach(), truth, rtol=0.25)
    assert torch.linalg.matrix_rank(network.body(torch.randn(20, network.architecture.vectors, 16))) == 6
    network.predictions(logits).sum().backward()
    assert not [name for name, weight in network.named_parameters() if not weight.grad.any()]


def test_a_step_reads_nothing_back(outcomes):
    device = torch.device("meta")
    step = Step(Network(dp.DLRM(outcomes, model="ple").architecture, Placement(device)), World(device), outcomes)
    batch = to_device(to_tensors(outcomes.train[:64].arrays, torch.int32), device)
    assert step(batch).is_meta and step.scorer.score_tensors(batch).shape == (64, 6)


@pytest.mark.parametrize("kept", [1, 0.25])
def test_every_outcome_is_calibrated(prepare, fit, kept):
    data = prepare(shop_log(100_000).drop(columns="w"), keep_negatives=kept, split="100/0/0", **ROLES)
    run, (site, ad) = fit(data, epochs=5, batch_size=512, weight_decay=0, table_l2=0), np.mgrid[:4, :4].reshape(2, -1)
    found = np.stack(list(run.predict_outcomes(pd.DataFrame({"site": site, "ad": ad})).values()), 1)
    np.testing.assert_allclose(found.mean(0), means(site, ad).mean(0), rtol=0.05)
    for predicted, true in zip(found.T, means(site, ad).T, strict=True):
        assert np.abs(predicted - true).mean() < 0.15 * true.std()


def test_one_negative_value_rules_out_the_log_link(prepare, outcomes):
    assert [bool(amount.is_skewed) for amount in dp.DLRM(outcomes).outputs.amounts.values()] == [True, True, False]
    rows = shop_log(300)[["site", "seconds"]]
    rows.loc[0, "seconds"] = -1
    assert not dp.DLRM(prepare(rows, target="seconds", split="100/0/0")).outputs.link(0).is_skewed


def test_the_documented_loop_learns_every_outcome(prepare):
    page = (ROOT / "docs/guides/outcomes.md").read_text(encoding="utf-8")
    data = prepare(shop_log(60_000)[["site", "ad", "click", "like", "seconds"]], label="click,like", target="seconds")
    names = {"dp": dp, "torch": torch, "F": torch.nn.functional, "data": data}
    exec(page.partition("```python")[2].partition("```")[0], names)
    metrics = dp.evaluate(names["model"], quiet=True)
    assert (
        metrics["auc"] > 0.6
        and metrics["outcomes"]["like"]["auc"] > 0.6
        and metrics["outcomes"]["seconds"]["r2"] > 0.03
    )


def test_an_ensemble_gives_the_mean_of_the_predictions(outcomes):
    members = [dp.DLRM(outcomes, seed=seed, init="reference").eval() for seed in range(3)]
    *each, found = (inference.predictions(one, outcomes.val[:].arrays) for one in (*members, Ensemble(members)))
    np.testing.assert_allclose(found, np.mean(each, axis=0), rtol=1e-4)


def test_it_resumes_exactly_and_trains_alike_on_two_ranks(outcomes, tmp_path):
    options = SMALL | {"model": "mmoe", "task_weights": "1,2,1,1,0.5,1", "optimizer": "sgd", "learning_rate": 0.02}
    run = dp.train(outcomes, tmp_path / "run", **options)
    with redirect_stdout(InterruptAfterOneEpoch()), pytest.raises(KeyboardInterrupt):
        dp.train(outcomes, tmp_path / "resumed", **options | {"quiet": False})
    assert_same_weights(dp.train(None, tmp_path / "resumed", resume=True, quiet=True, no_report=True), run)
    run_on_ranks(2, False, train_each, outcomes.path, tmp_path, {"ranks": options})
    assert_same_weights(dp.load(tmp_path / "ranks"), run, tolerance=1e-3)


def test_the_search_and_the_best_weights_go_by_all_outcomes(prepare, fit):
    rows = shop_log(8000)[["site", "ad", "click", "buy", "profit"]]
    run = fit(
        prepare(rows, label="click,buy", given="buy=click", target="profit"), trials=2, members=1, task_weights="1,2,3"
    )
    val, search = run.metrics["val"], run.metrics["train"]["search"]
    buy, profit = val["outcomes"]["buy"]["given"], val["outcomes"]["profit"]
    expected = val["logloss"] + 2 * buy["logloss"] * buy["rows"] / val["rows"] + 3 * (1 - profit["r2"]) / 2
    assert run.history.val_loss.min() == pytest.approx(expected)
    assert Objective((1, 2, 3)).loss_of_scores(
        Scores(run.model.encoder.schema.outcomes, np.load(run.path / "scores.npy"))
    ) == pytest.approx(Objective((1, 2, 3)).loss(run.metrics["test"]))
    assert "--task-weights 1.0,2.0,3.0" in search["flags"]
    for trial in search["trials"]:
        assert (
            trial["status"] == "dropped"
            or trial["loss"] > trial["logloss"] + 3 * (1 - trial["outcomes"]["profit"]["r2"]) / 2
        )


def test_a_target_alone_is_searched_and_continued(prepare, fit):
    rows = shop_log(3000)[["site", "ad", "profit"]]
    data = prepare(rows, target="profit", categorical="site,ad")
    run = fit(data, trials=2, members=2, epochs=4, click_statistics=2, no_report=False)
    assert run.metrics["test"]["r2"] > 0.55 and "auc" not in run.metrics["test"]
    assert run.predict(rows).mean() == pytest.approx(rows.profit.mean(), rel=0.05)
    continued = fit(prepare(rows[:500], extend=data), init_from=run, members=1, epochs=None, max_steps=1)
    assert continued.metrics["test"]["r2"] > 0.4


@pytest.mark.parametrize("weights", ["1,1", "0,0,0,0,0,0"])
def test_task_weights_must_fit_the_outcomes(outcomes, own_data, fit, weights):
    with pytest.raises(dp.PipelineError, match="a number for each of click, buy, like"):
        fit(outcomes, task_weights=weights)
    with pytest.raises(dp.PipelineError, match="needs several outcomes"):
        fit(own_data, task_weights="2")


def test_loaders_keep_their_form_and_reach_further_outcomes(outcomes):
    rows, stored = outcomes.train[:5], outcomes.arrays["train"]
    expected = np.column_stack([stored["labels"], stored["outcomes"]])[:5]
    assert len(rows) == 3 and dp.collate(rows).label.shape == (5,)
    batch = next(iter(dp.make_loader(outcomes.train, 5, shuffle=False, collate_fn=dp.collate_outcomes)))
    for found in (batch, dp.collate_outcomes([outcomes.train[number] for number in range(5)])):
        np.testing.assert_array_equal(found.label, expected)
        np.testing.assert_array_equal(found.weight, stored["weights"][:5])
