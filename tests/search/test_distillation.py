"""--distill: one model that has learned from an ensemble."""

import dataclasses
import itertools

import numpy as np
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu.fused_step import FusedStep
from dlrm_pipeline.search import distillation, search
from tests.support import SMALL, assert_same_weights, finished, own_log, torchrun, trending

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
DISTILLED = {"members": 3, "distill": True}


@pytest.fixture
def keeping_the_student(monkeypatch):
    """On so few rows, the validation loss may prefer a member by chance."""
    monkeypatch.setattr(search, "best_trial", lambda trials: trials[0])


@pytest.mark.usefixtures("keeping_the_student")
@pytest.mark.parametrize("options", [{}, {"keep_negatives": 0.3}, {"target": "visits"}], ids=str)
def test_the_student_is_one_model_that_is_nearer_the_ensemble_than_any_member(prepare, fit, options):
    frame, rows = own_log(6000), own_log(500, seed=1)
    data = prepare(frame.rename(columns={"clicked": options.get("target", "clicked")}), **options)
    ensemble, student = fit(data, members=3), fit(data, **DISTILLED)
    assert len(student.model.networks) == 1 and student.metrics["train"]["search"]["members"] == ["student"]
    models = [student, *map(dp.load, ensemble.model.members)]
    gaps = [np.abs(model.predict(rows) - ensemble.predict(rows)).mean() for model in models]
    assert gaps[0] < min(gaps[1:])


@pytest.mark.parametrize("is_timed", [False, True])
def test_the_ensemble_cannot_read_a_rows_own_label_in_its_click_statistics(prepare, fit, monkeypatch, is_timed):
    """Half the ids come once, so the statistics of all rows would give their labels away."""
    frame, random, lessons = trending(6000), np.random.default_rng(0), []
    frame["user_id"] = np.where(random.random(6000) < 0.5, frame.user_id, 100 + np.arange(6000))
    frame["once"] = 1.0 * (frame.user_id >= 100)
    frame["label"] = 1 * (random.random(6000) < np.where(frame.once, 0.5, 0.2 + 0.6 * (frame.user_id % 2)))
    data = prepare(
        frame[["label", "user_id", "once", "price", *["time"] * is_timed]], categorical="user_id", min_count=1
    )

    def watched(members, trainer, taught_by=distillation.taught_by):
        teach = taught_by(members, trainer)

        def watch(batch):
            labels = batch["labels"]
            teach(batch)
            lessons.append(np.stack([batch["dense"][:, 0], labels, batch["labels"]]))

        return watch

    monkeypatch.setattr(distillation, "taught_by", watched)
    # The best member, and so the student, may have no statistics where the others do.
    monkeypatch.setattr(distillation, "student_recipe", lambda best: dataclasses.replace(best, click_statistics=0))
    fit(data, click_statistics=3, min_count=1000, epochs=4, weight_decay=0, learning_rate=0.01, new_ids=(), **DISTILLED)
    once, labels, taught = np.concatenate(lessons, axis=1)
    of_common, of_single = (np.corrcoef(labels[once == flag], taught[once == flag])[0, 1] for flag in (0, 1))
    assert of_common > 0.4 and abs(of_single) < 0.15


def test_a_student_that_is_worse_than_a_member_is_not_kept(own_data, fit, monkeypatch, capsys):
    monkeypatch.setattr(distillation, "student_recipe", lambda best: dataclasses.replace(best, max_steps=1))
    run = fit(own_data, **DISTILLED | {"quiet": False})
    assert len(run.model.networks) == 1 and run.options["max_steps"] is None
    assert "which is better than the student" in capsys.readouterr().out


def test_a_student_of_refitted_members_resumes_bit_for_bit(own_data, fit, tmp_path, monkeypatch):
    options = DISTILLED | {"refit": True, "click_statistics": 4, "dropout": 0.1, "checkpoint_every": 5}
    steps, original = itertools.count(), FusedStep.__call__

    def failing(step, batch):
        return 1 / 0 if not step.step.recipe.table_l2 and next(steps) == 12 else original(step, batch)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FusedStep, "__call__", failing)
        dp.train(own_data, tmp_path / "run", **SMALL | options)
    resumed = dp.train(None, tmp_path / "run", resume=True, quiet=True, no_report=True)
    assert resumed.metrics["train"]["search"]["members"] == ["student"]
    assert_same_weights(resumed, fit(own_data, **options))


def test_the_command_of_a_finished_run_resumes_to_nothing_though_the_student_has_another_recipe(own_data, fit):
    options = SMALL | DISTILLED | {"refit": True, "table_l2": 0.01}
    run = fit(own_data, **options)
    assert run.options["table_l2"] == 0
    assert dp.train(own_data, run.path, resume=True, **options).metrics == run.metrics
    with pytest.raises(dp.PipelineError, match="--epochs was 2 and is now 4"):
        dp.train(own_data, run.path, resume=True, **options | {"epochs": 4})


def test_a_backtest_distills_its_new_models_and_updates_the_student(tmp_path):
    result = dp.backtest(trending(3000, days=4), tmp_path / "backtest", every="1d", epochs=1, quiet=True, **DISTILLED)
    assert len(result.record.measurements) > 3


def test_ranks_teach_as_one_process_does(own_data, fit, tmp_path):
    options = {"members": 2, "distill": True, "refit": True, "click_statistics": 4, "epochs": 1}
    finished(torchrun(2, data=own_data.path, out=tmp_path / "ranks", shard_above=20, **SMALL | options))
    assert_same_weights(dp.load(tmp_path / "ranks"), fit(own_data, **options), 1e-3)


def test_it_needs_several_models_and_one_outcome_and_cannot_be_added_to_a_run(prepare, own_data, own_run, fit):
    for options in ({}, {"trials": 3, "members": 1}, {"trials": None, "preset": "dlrm-kaggle"}):
        with pytest.raises(dp.PipelineError, match="--distill needs an ensemble"):
            fit(own_data, distill=True, **options)
    with pytest.raises(dp.PipelineError, match="--distill takes one outcome"):
        fit(prepare(own_log(300), label="clicked", target="price"), **DISTILLED)
    with pytest.raises(dp.PipelineError, match="--distill was left out"):
        dp.train(None, own_run.path, resume=True, distill=True)
