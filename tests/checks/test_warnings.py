"""What predict and preprocess --extend notice by themselves."""

import re
import warnings

import pytest

import dlrm_pipeline as dp
from tests.support import own_log

FAULTS = {
    r"outside the range of training in price \(far above": lambda rows: rows.assign(price=rows.price * 100),
    r"outside the range of training in price \(far below": lambda rows: rows.assign(price=rows.price / 100),
    r"unseen in training in site \(100%\)": lambda rows: rows.assign(site=rows.site.map(len)),
    "no value in ad_id": lambda rows: rows.assign(ad_id=None),
}


def messages(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(one.message) for one in caught]


@pytest.mark.parametrize("message", FAULTS)
def test_extend_warns_of_a_gross_change(message, own_data, prepare):
    with pytest.warns(dp.PipelineWarning, match=f"Compared with .*own: .*{message}"):
        data = prepare(FAULTS[message](own_log(600, seed=1)), extend=own_data)
    assert [finding.kind for finding in data.findings].count("drift") == 1


def test_extend_is_silent_on_a_day_with_new_users_and_higher_prices(own_data, prepare):
    rows = own_log(600, seed=1)
    assert not prepare(rows.assign(user_id=rows.user_id + 15, price=rows.price * 1.5), extend=own_data).findings


@pytest.mark.parametrize("message", FAULTS)
def test_predict_warns_of_a_gross_change_once(message, own_run):
    model, rows = dp.load(own_run.path), own_log(100, seed=1)
    assert not messages(lambda: model.predict(rows))
    (warning,) = messages(lambda: [model.predict(FAULTS[message](rows)) for _ in range(3)])
    assert re.search(message, warning)


def test_requests_are_judged_together_and_one_new_user_is_no_drift(own_run):
    model, rows = dp.load(own_run.path), own_log(200, seed=1)
    assert not messages(lambda: model.predict(rows.drop(columns="user_id"), context={"user_id": "new"}))
    in_cents = rows.assign(price=rows.price * 100).to_dict("records")
    (warning,) = messages(lambda: [model.predict([row]) for row in in_cents])
    assert "price (far above" in warning
