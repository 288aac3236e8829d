import warnings

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from tests.support import AS_READ, own_log

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")


def found(data):
    return {(finding.kind, *finding.columns) for finding in data.findings}


@pytest.fixture(scope="module")
def frame():
    return own_log(800).drop(columns="tags")


def test_clean_logs_have_no_findings(data, own_data):
    assert not data.findings and not own_data.findings


@pytest.mark.parametrize("options", [{}, {"hash_size": 1000, "randomize": "none"}])
def test_each_kind_of_leak_is_found_and_an_honest_column_is_not(prepare, frame, options):
    random = np.random.default_rng(1)
    frame = frame.assign(clicked=(random.random(800) < 0.25).astype(int))
    clicked = frame.clicked == 1
    some = clicked & (random.random(800) < 0.3)
    leaks = {
        "bought_at": frame.when.where(some),
        "skip_reason": np.where(some, None, random.choice(["a", "b"], 800)),
        "no_click": 1 - frame.clicked,
        "dwell": random.normal(frame.clicked * 5),
        "status": np.where(clicked ^ (random.random(800) < 0.01), "won", "lost"),
        "revenue": np.where(some, random.lognormal(size=800), 0),
    }
    honest = {"score": random.normal(frame.clicked * 2), "is_bot": (~clicked & (random.random(800) < 0.3)) * 1}
    data = prepare(frame.assign(**leaks, **honest), **options)
    assert found(data) == {("leak", name) for name in leaks}


def test_a_leak_shows_among_rare_clicks_and_in_every_later_call(tmp_path):
    rows = np.arange(30_000)
    clicked = rows % 1000 == 999
    frame = pd.DataFrame({"label": clicked, "site": rows % 7, "attributed": np.where(clicked, rows / 8, np.nan)})
    for _ in ("made", "up to date"):
        with pytest.warns(dp.PipelineWarning, match="attributed may leak.*only in clicked rows.*--ignore attributed"):
            dp.preprocess(frame, tmp_path / "data", quiet=True)
    assert found(dp.open_data(tmp_path / "data")) == {("leak", "attributed")}


def test_useless_columns_are_named_with_their_flag(prepare, frame):
    rows = np.arange(800)
    data = prepare(
        frame.assign(
            token=[f"t{row}" for row in rows],
            other_token=[f"u{row}" for row in rows],
            version=1.5,
            nothing=None,
            flag=np.where(rows % 2, "set", None),
            cost=frame.price,
            ad_name=[f"ad {7 * ad % 20}th" for ad in frame.ad_id],
        )
    )
    assert found(data) == {
        ("few values kept", "token", "other_token"),
        ("constant", "version", "nothing"),
        ("duplicate", "price", "cost"),
        ("duplicate", "ad_id", "ad_name"),
    }
    advised = {finding.message.rpartition("--ignore ")[2] for finding in data.findings}
    assert advised == {"token,other_token.", "version,nothing.", "cost.", "ad_name."}


def test_held_out_rows_that_differ_from_the_training_rows(prepare, frame):
    assert found(prepare(frame.drop(columns="when").sort_values("user_id"), group="none")) == {("unseen", "user_id")}
    frame, others = frame.drop(columns="when"), own_log(800, seed=1).drop(columns=["tags", "when"])
    eager = others.query("clicked == 1 or user_id < 10")
    assert found(prepare(frame, val=eager)) == {("click rate", "clicked")}
    assert not found(prepare(frame, val=others, keep_negatives=0.3))


def test_training_the_report_and_scoring_repeat_the_warning(prepare, fit, frame):
    name = "<i>paid_at"
    leaking = frame.assign(**{name: frame.when.where(frame.clicked == 1), "mobile": frame.ad_id > 5})
    with pytest.warns(dp.PipelineWarning, match=f"AUC is 1.0000.*--ignore '{name}'"):
        run = fit(prepare(leaking), no_report=False, epochs=6)
    page = (run.path / "report.html").read_text()
    assert "Column &lt;i&gt;paid_at may leak" in page and "AUC is 1.0000" in page and name not in page
    with pytest.warns(dp.PipelineWarning, match=f"no value in {name}"):
        run.predict(leaking.assign(**{name: None}))
    with pytest.warns(dp.PipelineWarning, match=r"unseen in training in mobile \(100%\)\."):
        run.predict(leaking.astype({"mobile": int}))
    with warnings.catch_warnings(action="error", category=dp.PipelineWarning):
        run.predict(leaking)
        run.predict(leaking[:5].assign(**{name: None}))


def test_a_flag_that_confirms_a_role_ends_its_warning(tmp_path):
    frame = pd.DataFrame({"label": [0, 1] * 4, "price": ["?", "?", 1.5, 2, 3, 4, 5, 6]})
    with pytest.warns(dp.PipelineWarning, match="--missing '\\?'"):
        dp.preprocess(frame, tmp_path / "data", **AS_READ)
    with warnings.catch_warnings(action="error", category=dp.PipelineWarning):
        dp.preprocess(frame, tmp_path / "data", missing="?", **AS_READ)
