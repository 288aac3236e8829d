"""model=, loss= and callback=: each gets a whole run."""

import json
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import dlrm_pipeline as dp
from tests.support import OWN_MODEL, SMALL, Mine, assert_same_weights, files_of, log_loss, own_log

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")


def several_outcomes(prepare, **options):
    log = own_log(3000)
    bought = (log.clicked * (log.w > 1)).mask(log.user_id < 10)
    return prepare(log.assign(bought=bought), label="clicked,bought", weight="w", **options)


def test_a_model_is_trained_reported_exported_and_asked_for_again(own_data, fit, tmp_path):
    run, frame = fit(own_data, **OWN_MODEL, epochs=8, no_report=False), own_log(30)
    assert run.metrics["test"]["auc"] > 0.7 and "custom Mine" in (run.path / "report.html").read_text()
    scores = run.predict(frame)
    np.testing.assert_array_equal(dp.load(run.path, model=Mine).predict(frame), scores)
    np.testing.assert_allclose(dp.export(run, tmp_path / "export", quiet=True).predict(frame), scores, atol=1e-5)
    assert dp.calibrate(run, own_log(900, seed=1), tmp_path / "calibrated").predict(frame).shape == (30,)
    with pytest.raises(dp.PipelineError, match=r"has the model custom Mine.*pass the same one as model="):
        dp.load(run.path).predict(frame)
    with pytest.raises(dp.PipelineError, match="no custom interaction"):
        dp.load(run.path, interaction=Mine)


def test_a_model_gives_several_outcomes_and_is_searched(prepare, fit):
    run = fit(several_outcomes(prepare), **OWN_MODEL, trials=2, members=2, epochs=6)
    assert [type(member.body.module) for member in run.model.members] == [Mine, Mine]
    assert run.metrics["test"]["outcomes"]["bought"]["auc"] > 0.65


def test_a_model_serves_in_a_loop_of_ones_own_and_in_a_pickled_estimator(own_data):
    assert dp.DLRM(own_data, model=Mine)(dp.collate(own_data.train[:5])).shape == (5,)
    rows = own_log(300)[["site", "price"]]
    estimator = dp.DLRMClassifier(trials=1, train_options={"model": Mine}).fit(rows, own_log(300).clicked)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(estimator)).predict_proba(rows), estimator.predict_proba(rows)
    )


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, vectors):
        return self.function(vectors)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Applying(lambda vectors: vectors.sum(1)), r"vectors \[B, 8, 8\] to logits \[B, 1\].*gave \[2, 8\]"),
        (Applying(lambda vectors: vectors.sum((1, 2)).view(2, 1)), r"logits \[B, 1\], and for B = 5 this one failed"),
        (Applying(lambda vectors: vectors[:, 99, :1]), r"logits \[B, 1\].*IndexError"),
        (Applying(lambda vectors: (vectors, vectors)), "gave a tuple"),
        (lambda count, width: torch.nn.Linear(1, 1), r"\(count, width, outcomes\), here \(8, 8, 1\)"),
        (lambda *sizes: None, "made a NoneType"),
    ],
)
def test_a_mistake_in_a_model_names_the_shapes(own_data, fit, tmp_path, model, message):
    with pytest.raises(dp.PipelineError, match=message):
        fit(own_data, **OWN_MODEL | {"model": model})
    assert not files_of(tmp_path)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (binary_cross_entropy_with_logits, r"logits \[128\] and labels \[128\].*gave \[\].*reduction='none'"),
        (lambda logits, labels: logits[:, None] - labels, r"each row, \[128\], and this one gave \[128, 128\]"),
        (lambda logits: logits, r"each row, \[128\], and this one failed: TypeError"),
        (lambda logits, labels: (logits > 0).float(), "has no gradient"),
        (lambda logits, labels: 0.0, "gave a float"),
        ("focal", "takes a function"),
    ],
)
def test_a_mistake_in_a_loss_names_the_shapes(own_data, fit, tmp_path, loss, message):
    with pytest.raises(dp.PipelineError, match=message):
        fit(own_data, loss=loss)
    assert not files_of(tmp_path)


def test_options_that_a_model_cannot_read_are_refused(own_data, fit):
    with pytest.raises(dp.PipelineError, match="of your own has no use for --top-mlp"):
        fit(own_data, model=Mine)
    with pytest.raises(dp.PipelineError, match="Leave out interaction="):
        fit(own_data, model=Mine, interaction=torch.nn.Flatten(1))


def test_the_log_loss_as_ones_own_trains_as_the_built_in_one(prepare, fit):
    """With row weights and thinned negatives, and then with empty cells and task weights too."""
    options = {"plain": True, "max_steps": 8, "optimizer": "sgd", "table_optimizer": "sgd"}
    data = prepare(own_log(3000), weight="w", keep_negatives=0.5)
    assert_same_weights(fit(data, loss=log_loss, **options), fit(data, **options), 1e-6)
    data, options = several_outcomes(prepare, keep_negatives=0.5), options | {"task_weights": "1,3"}
    for loss in (log_loss, lambda logits, labels: log_loss(logits, labels).sum(1)):
        assert_same_weights(fit(data, loss=loss, **options), fit(data, **options), 1e-6)


def test_a_loss_decides_what_the_fast_paths_learn_too(own_data, fit):
    flipped = fit(
        own_data,
        loss=lambda logits, labels: log_loss(logits, 1 - labels),
        validations_per_epoch=1,
        epochs=1,
        batch_size=32,
    )
    assert flipped.metrics["test"]["auc"] < 0.4 and pickle.loads(pickle.dumps(flipped)).predict(own_log(3)).shape == (
        3,
    )


def test_a_loss_that_inflates_the_scores_is_told_to_calibrate(own_data, fit):
    with pytest.warns(dp.PipelineWarning, match=r"Worse than a constant.*times their rate.*calibrate RUN"):
        options = {"validations_per_epoch": 1, "epochs": 1, "batch_size": 8}
        fit(own_data, loss=lambda logits, labels: log_loss(logits, labels) * (1 + 20 * labels), **options)


def test_a_run_resumes_with_its_code_and_with_no_other(own_data, fit, tmp_path):
    def interrupt(row):
        if row["epoch"] > 0.7:
            signal.raise_signal(signal.SIGINT)

    options = SMALL | OWN_MODEL | {"loss": log_loss}
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, tmp_path / "run", callback=interrupt, **options)
    for loss, message in (
        (None, "pass the same one as loss="),
        (torch.sub, "was custom log_loss and is now custom sub"),
    ):
        with pytest.raises(dp.PipelineError, match=message):
            dp.train(own_data, tmp_path / "run", resume=True, **options | {"loss": loss})
    assert_same_weights(dp.train(own_data, tmp_path / "run", resume=True, **options), fit(own_data, **options))


def test_a_runs_options_bring_its_code_along_and_are_plain_text(own_data, fit, tmp_path):
    run = fit(own_data, **OWN_MODEL, loss=log_loss)
    assert_same_weights(dp.train(own_data, tmp_path / "again", **run.options, quiet=True, no_report=True), run)
    saved = json.loads(json.dumps(run.options))
    assert (saved["model"], saved["loss"]) == ("custom Mine", "custom log_loss")
    for options in (saved, {"config": run.path / "config.toml"}):
        with pytest.raises(dp.PipelineError, match="files hold no code"):
            dp.train(own_data, tmp_path / "other", **options)
    given = {"model": Mine, "loss": log_loss, "quiet": True, "no_report": True}
    assert_same_weights(dp.train(own_data, tmp_path / "other", config=run.path / "config.toml", **given), run)


def test_a_callback_gets_the_history_and_changes_nothing(own_data, own_run, fit):
    rows = []
    run = fit(own_data, callback=lambda row: rows.append(row) or len(rows))
    pd.testing.assert_frame_equal(pd.DataFrame(rows), run.history.drop(columns="val_rmse"))
    assert_same_weights(run, own_run)


@pytest.mark.parametrize("more", [{}, {"trials": 3, "refit": True}])
def test_a_callback_ends_the_run_with_its_best_weights(own_data, tmp_path, more):
    run = dp.train(own_data, tmp_path / "run", callback=lambda row: np.float64(row["epoch"]) > 0.5, **SMALL | more)
    assert 0.5 < run.history.epoch.iloc[-1] < 1 and run.metrics["train"]["steps"] == run.history.step.iloc[-1]
    assert dp.evaluate(run, split="val").metrics["logloss"] == pytest.approx(run.history.val_logloss.min(), abs=1e-6)


def test_optuna_prunes_through_a_callback(own_data, fit):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        def report(row):
            trial.report(row["val_logloss"], row["step"])
            if trial.should_prune():
                raise optuna.TrialPruned

        return fit(own_data, callback=report).metrics["val"]["logloss"]

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0))
    study.optimize(objective, 2)
    assert [trial.state.name for trial in study.trials] == ["PRUNED"] * 2
