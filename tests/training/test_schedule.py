"""Learning rates over a run, and runs that have no usable validation rows."""

import signal

import numpy as np
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu.fused_step import FusedStep
from dlrm_pipeline.training import schedule as pauses
from tests.support import SMALL, Interrupting, assert_same_weights, checkpoint, own_log


@pytest.mark.parametrize(
    ("options", "steps", "warm_up"),
    [({"batch_size": 480, "epochs": 6}, 30, 3), ({"batch_size": 12}, 400, 40), ({"max_steps": 17}, 17, 2)],
)
def test_the_default_rates_warm_up_for_an_eighth_of_the_run_at_most_then_fall_to_zero(
    own_data, fit, monkeypatch, options, steps, warm_up
):
    rates, take_step = [], FusedStep.__call__

    def note(fused, batch):
        rates.append([float(optimizer.rate) for optimizer in (fused.step.optimizer, fused.table_optimizer)])
        return take_step(fused, batch)

    monkeypatch.setattr(FusedStep, "__call__", note)
    run = fit(own_data, **options)
    factors = [min((step + 1) / (warm_up + 1), 1) * (1 - step / steps) for step in range(steps)]
    peaks = run.options["learning_rate"], run.options["table_learning_rate"]
    np.testing.assert_allclose(rates, np.outer(factors, peaks), rtol=1e-6)


def test_a_preset_that_stops_on_validation_trains_one_epoch_without_it(prepare, fit):
    data = prepare(own_log(300), split="100/0/0")
    with pytest.warns(dp.PipelineWarning, match="bars stops on the validation loss.*one epoch"):
        assert fit(data, preset="bars", epochs=None).metrics["train"]["rows"] == 300
    assert fit(data, preset="bars", epochs=3).metrics["train"]["rows"] == 900


def test_validation_rows_of_one_class_are_pointed_out_and_choose_nothing(prepare, fit):
    with pytest.warns(dp.PipelineWarning, match="(val|test) rows hold one class only.*--split-by random"):
        data = prepare(own_log(1000).drop(columns="when").sort_values("clicked"))
    with pytest.warns(dp.PipelineWarning, match="validation rows.*one class only"):
        train = fit(data).metrics["train"]
    assert train["best_step"] == train["steps"]


@pytest.mark.parametrize("step", [5, 38])
def test_a_stop_does_not_wait_for_a_slow_validation_which_runs_on_resume(own_data, fit, tmp_path, monkeypatch, step):
    out, options = tmp_path / "run", SMALL | {"interaction": Interrupting()}
    monkeypatch.setattr(pauses, "SECONDS_TO_REACT", 0)
    with pytest.raises(SystemExit):
        dp.train(own_data, out, **options | {"interaction": Interrupting(step, signal.SIGTERM)})
    assert checkpoint(out) == f"step-{step:09}-unvalidated" and step not in list(dp.load(out).history.get("step", []))
    resumed, unbroken = dp.train(own_data, out, resume=True, **options), fit(own_data, **options)
    assert_same_weights(resumed, unbroken)
    assert resumed.history.drop(columns="seconds").equals(unbroken.history.drop(columns="seconds"))
