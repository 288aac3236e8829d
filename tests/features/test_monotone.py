"""train --monotone holds for any weights, wherever the model scores."""

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from tests.support import OWN_MODEL, own_log, trending

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
VALUES = np.concatenate([[-1e30, -1, 0], np.arange(1, 500) / 100, [9, 1e4, 1e30]])
SIGNS = {"bid": 1, "price": -1}


def auctions(rows):
    """Clicks go up and down with the bid, so a free model would too. Bids repeat, and so would get statistics."""
    frame, random = trending(rows), np.random.default_rng(1)
    bid = random.integers(1, 40, rows) / 10
    label = np.where(random.random(rows) < 0.5, np.sin(4 * bid) + bid / 3 > 0.7, frame.label).astype(int)
    return frame.assign(bid=np.where(random.random(rows) < 0.05, np.nan, bid), label=label, bought=label * (bid > 1))


def wrong_way(predict, frame, column):
    """The largest step against the column's direction, as it runs through all values in some rows."""
    rows = frame[-6:].loc[lambda own: own.index.repeat(len(VALUES))].assign(**{column: np.tile(VALUES, 6)})
    scores = np.array(list(predict(rows).values())).reshape(-1, len(VALUES))
    return -(SIGNS[column] * np.diff(scores)).min()


def test_it_holds_in_every_scorer_of_an_ensemble_with_statistics_and_counters(prepare, fit, tmp_path):
    frame = auctions(6000)
    data = prepare(frame, label="label,bought", given="bought=label", event_delay="1m", counters="item_id")
    options = {"click_statistics": 6, "members": 2}
    assert wrong_way(fit(data, **options).predict_outcomes, frame, "bid") > 0.02
    run = fit(data, monotone="bid:+,price:-", **options)
    calibrated = dp.calibrate(run, auctions(2000), tmp_path / "calibrated")
    export = dp.export(calibrated, tmp_path / "export", int8=True, quiet=True)

    def as_file(rows):
        rows.to_parquet(tmp_path / "rows.parquet")
        return run.predict_outcomes(tmp_path / "rows.parquet")

    def as_request(rows):
        return export.score_request(rows.to_dict("records")).outputs

    for predict in (run.predict_outcomes, as_file, calibrated.predict_outcomes, as_request):
        assert max(wrong_way(predict, frame, column) for column in SIGNS) < 3e-7
    assert (run.predict(frame[-50:].assign(bid=3.9)) > run.predict(frame[-50:].assign(bid=0.1)) + 0.02).all()


@pytest.mark.parametrize("options", [{"click_statistics": 6}, {"model": OWN_MODEL["model"]}, {"preset": "dlrm-kaggle"}])
def test_it_holds_for_random_weights(prepare, options):
    frame = auctions(2000).drop(columns=["bought", "time"])
    model = dp.DLRM(prepare(frame), monotone=SIGNS, **options).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5 / parameter.shape[-1] ** 0.5)
    assert max(wrong_way(dp.load(model).predict_outcomes, frame, column) for column in SIGNS) < 3e-7


def test_the_slope_depends_on_the_rest_of_the_row(prepare, fit):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"site": random.choice(["flat", "steep"], 20_000), "bid": random.normal(size=20_000).round(3)})
    logits = np.where(frame.site == "steep", 2 * frame.bid, 0)
    run = fit(prepare(frame.assign(label=random.logistic(size=20_000) < logits)), monotone="bid:+")
    low, high = (run.predict({"site": ["flat", "steep"], "bid": [bid, bid]}) for bid in (-1, 1))
    np.testing.assert_allclose(high - low, [0, 0.76], atol=0.08)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monotone": "price"}, r"as in bid:\+,price:-"),
        ({"monotone": "price:+,price:-"}, "each column once"),
        ({"monotone": "prize:+"}, "Did you mean 'price'"),
        ({"monotone": "ad_id:+"}, "Preprocess with --dense ad_id"),
        ({"monotone": "price:+", "ignore": "price"}, "both --monotone and --ignore"),
        ({"monotone": "price:+", "init": "regression"}, "cannot hold --monotone"),
    ],
)
def test_what_cannot_hold_is_refused(own_data, tmp_path, options, message):
    with pytest.raises(dp.PipelineError, match=message):
        dp.train(own_data, tmp_path / "run", **options)


def test_a_side_table_that_is_joined_on_the_column_is_refused(prepare, fit):
    frame = auctions(500).assign(bid=np.arange(500) % 3 + 1)
    data = prepare(frame, dense="bid", join={"bid": pd.DataFrame({"bid": [1, 2, 3], "tier": list("bac")})})
    with pytest.raises(dp.PipelineError, match="would undo --monotone"):
        fit(data, monotone="bid:+")


def test_an_amount_that_follows_a_label_must_be_one_that_stays_positive(prepare, fit):
    frame, options = own_log(1000), {"label": "clicked", "target": "gain", "given": "gain=clicked"}
    skewed = frame.clicked * np.random.default_rng(0).lognormal(size=len(frame))
    run = fit(prepare(frame.assign(gain=skewed), **options), monotone="price:+")
    low, high = (run.predict_outcomes(frame.assign(price=price))["gain"] for price in frame.price.quantile([0.2, 0.8]))
    assert (high >= low).all()
    with pytest.raises(dp.PipelineError, match=r"cannot hold for gain.*without --given"):
        fit(prepare(frame.assign(gain=skewed - frame.clicked), **options), monotone="price:+")
