"""--refit: training the chosen recipes on the validation rows too."""

import numpy as np
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.features.statistics.layer import column_names
from dlrm_pipeline.jobs import finish
from dlrm_pipeline.model.constants import CODE_BITS
from tests.support import SMALL, assert_same_weights, news, own_log


def changing_log():
    """From the validation rows on, ad 3 is always clicked, and so is an ad that is new."""
    frame = own_log(4000)
    frame.loc[2000::9, "ad_id"] = 77
    return frame.assign(clicked=np.where((frame.index >= 2000) & frame.ad_id.isin([3, 77]), 1, frame.clicked))


@pytest.mark.parametrize("options", [{}, {"trials": 3, "members": 2, "click_statistics": 4}])
def test_the_model_learns_from_the_validation_rows_and_is_not_judged_on_them(prepare, fit, options):
    data, rows = prepare(changing_log(), split="50/40/10"), own_log(200)
    chosen, refit = (fit(data, refit=refit, no_report=False, **options) for refit in (False, True))
    for ad in (3, 77):
        assert refit.predict(rows.assign(ad_id=ad)).mean() > chosen.predict(rows.assign(ad_id=ad)).mean() + 0.03
    assert refit.metrics["val"]["rows"] == 0 and len(refit.model.networks) == len(chosen.model.networks)
    assert dp.evaluate(refit.path, quiet=True).metrics == pytest.approx(refit.metrics["test"], abs=1e-6)
    with pytest.warns(dp.PipelineWarning, match="trained this run on the validation rows"):
        dp.evaluate(refit, split="val", quiet=True)


def test_a_new_id_has_the_click_statistics_that_it_had_in_training(prepare, fit):
    """Many validation rows have an item that the vocabulary lacks, and they all share one id."""
    data = prepare(news(3000))
    counts = fit(data, refit=True, click_statistics=4).model.statistics.counts
    number = counts.columns.tolist().index([column_names(data.schema).index("item_id"), len(column_names(data.schema))])
    rows = dict(zip(counts.keys.tolist(), counts.by_fold[:, :, 0].sum(1), strict=False))
    unseen, known = ((number << 2 * CODE_BITS) + (item << CODE_BITS) for item in (1, 2))
    assert rows.get(unseen, 0) == 0 < rows[known]


def test_down_sampled_rows_stay_calibrated(prepare, fit):
    run = fit(prepare(own_log(8000), split="30/50/20", keep_negatives=0.2), refit=True)
    assert run.metrics["test"]["calibration"] == pytest.approx(1, abs=0.08)


def test_a_refit_that_fails_at_its_end_resumes_to_the_same_model(own_data, fit, tmp_path, monkeypatch):
    options = {"refit": True, "click_statistics": 4}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(finish, "_commit", lambda *_, **__: 1 / 0)
        dp.train(own_data, tmp_path / "run", **SMALL | options)
    resumed = dp.train(None, tmp_path / "run", resume=True, quiet=True, no_report=True)
    assert_same_weights(resumed, fit(own_data, **options))


def test_it_needs_validation_rows_and_cannot_be_added_to_a_run(prepare, fit, own_run):
    with pytest.raises(dp.PipelineError, match="--refit adds the validation rows"):
        fit(prepare(own_log(300), split="90/0/10"), refit=True)
    with pytest.raises(dp.PipelineError, match="--refit was left out"):
        dp.train(None, own_run.path, resume=True, refit=True)
