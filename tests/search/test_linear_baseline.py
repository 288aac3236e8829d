"""The linear model that the default search falls back to, and the warning for a model that is worse than a constant."""

import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import dlrm_pipeline as dp
from dlrm_pipeline.cli.main import main
from tests.support import assert_same_weights, finished, own_log, paired_log, torchrun

QUIET = {"quiet": True, "no_report": True}


def additive_log(rows, seed, base=-1.0, strength=1.0):
    random, effects = np.random.default_rng(seed), np.random.default_rng(99).normal(0, 0.7, (2, 15))
    frame = pd.DataFrame({name: random.integers(0, 15, rows) for name in ("user_id", "ad_id")})
    frame["quality"] = random.normal(0, 1, rows).round(3)
    logits = base + strength * (effects[0][frame.user_id] + effects[1][frame.ad_id] + 0.8 * frame.quality)
    return frame.assign(label=(random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int))


def plain_regression(train, rows):
    def features(frame):
        logs = np.arcsinh(frame.quality), np.arcsinh(train.quality)
        standard = (logs[0] - logs[1].mean()) / logs[1].std(ddof=0)
        return np.column_stack([standard, np.eye(15)[frame.user_id], np.eye(15)[frame.ad_id]])

    return (
        LogisticRegression(tol=1e-8, max_iter=1000)
        .fit(features(train), train.label)
        .predict_proba(features(rows))[:, 1]
    )


def test_the_regression_is_scikit_learns_in_torch_and_in_requests(prepare, tmp_path):
    frame, rows = additive_log(1000, seed=0), additive_log(100, seed=1)
    run = dp.train(prepare(frame), tmp_path / "run", init="regression", **QUIET)
    for model in (dp.load(run.path), run.model):
        np.testing.assert_allclose(dp.predict(model, rows), plain_regression(frame[:800], rows), atol=5e-3)


def test_the_regression_undoes_down_sampling_and_is_the_same_on_ranks(prepare, tmp_path):
    frame, options = additive_log(8000, seed=0, base=-2), {"init": "regression"} | QUIET
    run = dp.train(data := prepare(frame, keep_negatives=0.3), tmp_path / "run", **options)
    assert run.predict(frame).mean() == pytest.approx(frame.label.mean(), rel=0.06)
    finished(torchrun(2, data=data.path, out=tmp_path / "ranks", shard_above=10, **options))
    np.testing.assert_allclose(dp.predict(tmp_path / "ranks", frame[:50]), run.predict(frame[:50]), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The test R")
def test_the_regression_fits_every_kind_of_outcome_from_every_kind_of_column(prepare, tmp_path):
    frame, random = own_log(3000), np.random.default_rng(0)
    picture = random.normal(size=(3000, 2)).round(2)
    frame = frame.assign(
        picture=picture.tolist(),
        bought=frame.clicked * (picture[:, 0] > 0),
        spent=(5 + 3 * picture[:, 1] + frame.ad_id % 3).round(2),
    )
    roles = {"label": "clicked,bought", "given": "bought=clicked", "target": "spent", "list": "tags:3"}
    data = prepare(frame, history="seen=ad_id:3", per="user_id", vector="picture", **roles)
    metrics = dp.train(data, tmp_path / "run", init="regression", **QUIET).metrics["test"]
    assert metrics["auc"] > 0.7 and metrics["outcomes"]["bought"]["given"]["auc"] > 0.98
    assert metrics["outcomes"]["spent"]["r2"] > 0.99


@pytest.mark.filterwarnings("ignore:.*one class only")
@pytest.mark.parametrize(("rows", "base", "strength"), [(500, -1, 1), (5000, -6, 1), (500, -1, 0)])
def test_the_default_is_no_worse_than_a_plain_regression_or_a_constant(prepare, tmp_path, rows, base, strength):
    """One small log is a matter of luck, so this takes the mean of several."""
    new, losses = additive_log(50_000, 9, base, strength), []
    for seed in range(4):
        frame = additive_log(rows, seed, base, strength)
        train, run = frame[: rows * 8 // 10], dp.train(prepare(frame), tmp_path / f"run-{seed}", **QUIET)
        predictions = run.predict(new), plain_regression(train, new), np.full(len(new), train.label.mean())
        losses.append([log_loss(new.label, predicted) for predicted in predictions])
    ours, plain, constant = np.mean(losses, axis=0)
    assert ours < 1.005 * plain and ours < (1 if strength else 1.02) * constant  # Noise can look like signal.


def test_a_network_is_kept_where_it_is_clearly_better_and_the_printed_flags_repeat_a_regression(prepare, tmp_path):
    run = dp.train(prepare(paired_log(2200)), tmp_path / "paired", **QUIET)
    trials = run.metrics["train"]["search"]["trials"]
    assert trials[-1]["options"]["init"] == "regression" != run.options["init"] and run.metrics["test"]["auc"] > 0.8
    run = dp.train(data := prepare(additive_log(500, seed=0)), tmp_path / "small", **QUIET)
    flags = run.metrics["train"]["search"]["flags"]
    main(["train", "--data", str(data.path), "--out", str(tmp_path / "again"), "--no-report", *shlex.split(flags)])
    assert "--init regression" in flags
    assert_same_weights(dp.load(tmp_path / "again"), run)


def test_a_regression_goes_on_learning_the_next_day(prepare, tmp_path):
    first = dp.train(prepare(additive_log(200, seed=0)), tmp_path / "first", init="regression", **QUIET)
    later, rows = prepare(additive_log(6000, seed=1), extend=first), additive_log(5000, seed=2)
    with pytest.warns(dp.PipelineWarning, match="is a linear model, and so will this run be"):
        second = dp.train(later, tmp_path / "second", init_from=first, **QUIET)
    assert log_loss(rows.label, second.predict(rows)) < log_loss(rows.label, first.predict(rows)) - 0.01


def test_a_shape_or_a_length_that_is_no_regression_is_refused(own_data, tmp_path):
    with pytest.raises(dp.PipelineError, match="Leave out --top-mlp, --epochs"):
        dp.train(own_data, tmp_path / "run", init="regression", top_mlp="8", epochs=5)


def test_a_regression_is_not_said_to_need_more_epochs(own_data, tmp_path):
    run = dp.train(own_data, tmp_path / "run", init="regression", quiet=True)
    assert "Still improving" not in (run.path / "report.html").read_text()


def test_a_model_that_has_learned_nothing_ends_with_a_warning(prepare, fit):
    with pytest.warns(dp.PipelineWarning, match="No better than a constant"):
        fit(prepare(additive_log(3000, seed=0, strength=0)))


def test_a_model_that_is_worse_than_a_constant_ends_with_a_warning_and_no_advice_to_calibrate(prepare, fit):
    frame = additive_log(3000, seed=0, base=0)
    frame.loc[2700:, "label"] = 1 - frame.label[2700:]
    with pytest.warns(dp.PipelineWarning, match=r"Worse than a constant\. Its log loss is [\d.]+% above"):
        report = (fit(prepare(frame), no_report=False).path / "report.html").read_text()
    assert "Worse than a constant" in report and "calibrate RUN" not in report
