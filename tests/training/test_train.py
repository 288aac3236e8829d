import json
import shutil

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.base import console
from dlrm_pipeline.model import placement
from tests.support import SMALL, files_of, own_log


def test_defaults_learn_and_the_run_folder_says_how_well(own_data, tmp_path):
    run = dp.train(own_data, tmp_path / "run", quiet=True, tensorboard=True, trials=1)
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert metrics == run.metrics and metrics["test"]["auc"] > 0.72 and metrics["test"]["rows"] == len(own_data.test)
    assert metrics["train"]["rows_per_second"] == pytest.approx(metrics["train"]["rows"] / metrics["train"]["seconds"])
    assert b"val/auc" in next((run.path / "tensorboard").iterdir()).read_bytes()


def test_the_best_weights_are_kept_and_patience_stops_within_an_epoch(data, fit):
    run = fit(data, epochs=30, table_learning_rate=0.5, patience=3)
    history, train = run.history, run.metrics["train"]
    best = history.val_logloss.idxmin()
    assert len(history) == best + 4 and train["best_step"] == history.step[best] < train["steps"] < 30 * 32
    assert dp.evaluate(run.path, split="val")["logloss"] == pytest.approx(history.val_logloss[best], abs=1e-7)


def test_bars_cuts_its_rate_on_a_plateau_and_stops(data, fit):
    run = fit(data, preset="bars", epochs=60, learning_rate=0.01, table_learning_rate=0.01, patience=4)
    moves = run.history.val_logloss.diff().abs()
    assert len(moves) < 60 and moves.iloc[-1] < 0.05 * moves.iloc[-4]


def test_max_steps_crosses_epochs_with_no_validation_rows(prepare, fit):
    run = fit(prepare(own_log(300), split="100/0/0"), epochs=None, max_steps=10)
    assert (run.metrics["train"]["steps"], run.metrics["train"]["rows"], run.metrics["val"]["rows"]) == (10, 1028, 0)


def test_redirected_progress_is_plain_lines(data, fit, capsys, monkeypatch):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.delitem(__import__("sys").modules, "ipykernel", raising=False)
    fit(data, quiet=False)
    printed = capsys.readouterr()
    assert "\r" not in printed.out + printed.err and "C26 " in printed.out
    assert any(all(part in line for part in ("rows/s", "loss", "left")) for line in printed.out.splitlines())


def test_a_run_is_replaced_only_when_asked_and_a_foreign_folder_never(data, fit, tmp_path):
    run = fit(data, max_steps=3)
    with pytest.raises(dp.PipelineError, match=r"--overwrite.*--resume"):
        dp.train(data, run.path)
    assert dp.train(data, run.path, overwrite=True, max_steps=2, **SMALL).metrics["train"]["steps"] == 2
    assert run.metrics["train"]["steps"] == 3
    with pytest.raises(dp.PipelineError, match="replaced by another run"):
        _ = run.model
    before = files_of(data.path)
    for flag in ("overwrite", "resume"):
        with pytest.raises(dp.PipelineError, match="never replaced"):
            dp.train(data, data.path, **{flag: True})
    assert files_of(data.path) == before


def test_what_cannot_work_is_said_before_the_first_step(data, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(dp.PipelineError, match="Cannot write"):
        dp.train(data, tmp_path / "file" / "run")
    with pytest.raises(dp.PipelineError, match="--cross-rank would do nothing"):
        dp.train(data, tmp_path / "run", cross_rank=4)
    monkeypatch.setattr(placement, "free_host_memory", lambda: 1000)
    with pytest.raises(dp.PipelineError, match=r"need \d+\.\d kB of host memory, and 1\.0 kB is free.*--max-ids"):
        dp.train(data, tmp_path / "run")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(dp.PipelineError, match="Leave out --gpu"):
        dp.train(data, tmp_path / "run", gpu=True)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


class Poisoned(torch.nn.Module):
    steps = 0

    def forward(self, vectors):
        self.steps += self.training
        return vectors.flatten(1) * (np.nan if self.steps >= 13 else 1)


def test_a_loss_that_is_not_finite_names_its_step_and_keeps_the_last_checkpoint(data, tmp_path):
    with pytest.raises(dp.PipelineError, match=r"not finite \(nan\) at step 13.*step-000000010"):
        dp.train(data, tmp_path / "run", interaction=Poisoned(), checkpoint_every=5, **SMALL)
    assert np.isfinite(dp.load(tmp_path / "run", interaction=Poisoned()).probabilities(*data.val[:][:2])).all()


class Pooled(torch.nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.mix = torch.nn.Linear(count, 2)

    def forward(self, vectors):
        return self.mix(vectors.transpose(1, 2)).flatten(1)


class Scaled(Pooled):
    def forward(self, vectors):
        return 2 * super().forward(vectors)


def test_a_users_interaction_is_trained_saved_and_asked_for_again(own_data, fit):
    run, frame = fit(own_data, interaction=Pooled, weight_decay=0), own_log(20)
    start = dp.DLRM(own_data, interaction=Pooled, embedding_dim=8, bottom_mlp="16").body.interaction.mix.weight
    assert (run.model.body.interaction.mix.weight - start).abs().min() > 1e-5
    for other in (Scaled, Scaled(9, 8), lambda count, width: Scaled(count, width)):
        with pytest.raises(dp.PipelineError, match="trained with the interaction Pooled, not Scaled"):
            dp.load(run.path, interaction=other)
    assert (
        fit(own_data, interaction=lambda *sizes: Pooled(*sizes), max_steps=1).options["interaction"] == "custom Pooled"
    )
    assert dp.load(run.path, interaction=Pooled).predict(frame).tolist() == run.predict(frame).tolist()
    with pytest.raises(dp.PipelineError, match="custom Pooled"):
        dp.load(run.path).predict(frame)
    with pytest.raises(dp.PipelineError, match=r"to features \[B, K\]"):
        fit(own_data, interaction=torch.nn.Identity())


def test_scores_are_corrected_for_thinned_negatives(prepare, fit):
    frame = own_log(30_000)
    run = fit(prepare(frame, keep_negatives=0.1, split="60/0/40"), epochs=6)
    assert run.metrics["test"]["calibration"] == pytest.approx(1, abs=0.05)
    assert run.predict(frame).mean() / frame.clicked.mean() == pytest.approx(1, abs=0.05)


def test_damaged_and_newer_runs_are_explained(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    for path in copy.glob("*/table-3.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(dp.PipelineError, match=r"table-3.*truncated"):
        _ = dp.load(copy).model
    (copy / "run.json").write_text(json.dumps(run.folder.folder.content | {"format_version": 99}))
    with pytest.raises(dp.PipelineError, match="Upgrade"):
        dp.load(copy)
