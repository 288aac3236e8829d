"""evaluate, compare and the report."""

from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import dlrm_pipeline as dp
from tests.support import own_log


def test_evaluation_of_raw_rows_equals_that_of_the_stored_split(own_run):
    test = own_log(3001)[2700:]
    for found in (dp.evaluate(own_run.path), dp.evaluate(own_run, test)):
        assert found.metrics == pytest.approx(own_run.metrics["test"], abs=1e-6)
    assert own_run.metrics["test"]["auc"] == pytest.approx(
        roc_auc_score(test.clicked, own_run.predict(test), sample_weight=test.w)
    )
    with pytest.raises(dp.PipelineError, match="no label column clicked"):
        dp.evaluate(own_run, test.drop(columns="clicked"))


def test_slices_and_groups_use_raw_values(own_run):
    test = own_log(3001)[2700:]
    unseen = test.assign(user_id=test.user_id + 1000)  # All of these share one id.
    for rows, found in (
        (test, dp.evaluate(own_run, by="site", group="user_id")),
        (unseen, dp.evaluate(own_run, unseen, by="site", group="user_id")),
    ):
        rows = rows.assign(score=own_run.predict(rows))

        def auc(part):
            return roc_auc_score(part.clicked, part.score, sample_weight=part.w)

        assert {site: metrics["auc"] for site, metrics in found.slices.items()} == pytest.approx(
            {site: auc(part) for site, part in rows.groupby("site")}
        )
        mixed = [part for _, part in rows.groupby("user_id") if part.clicked.nunique() == 2]
        assert found.group["auc"] == pytest.approx(
            np.average(list(map(auc, mixed)), weights=[part.w.sum() for part in mixed])
        )
        assert found.group["groups"] == len(mixed) and "café" in repr(found)
    with pytest.raises(dp.PipelineError, match="--keep ad_id"):
        dp.evaluate(own_run, by="ad_id")
    assert "one class only" in repr(dp.evaluate(own_run, test[test.clicked == 1]))


def test_compare_pairs_runs_and_shows_what_differs(own_run, prepare, fit):
    other_vocabulary = prepare(own_log(3001), weight="w", list="tags:3", min_count=60)
    poor = fit(other_vocabulary, max_steps=1, learning_rate=1e-9, table_learning_rate=1e-9)
    found = dp.compare(own_run, poor.path, baseline=True)
    assert set(found.options.index) >= {"--max-steps", "preprocess --min-count"} and "--seed" not in found.options.index
    auc = found.differences.query("metric == 'AUC'").loc[poor.path.name]
    assert auc.low < auc.difference < auc.high < 0 and auc.verdict == "worse"
    assert auc.difference == pytest.approx(poor.metrics["test"]["auc"] - own_run.metrics["test"]["auc"])
    assert found.metrics.loc["logistic baseline", "AUC"] > 0.72
    assert not dp.compare(own_run, own_run).differences[["low", "high"]].to_numpy().any()


def test_compare_refuses_other_rows_even_with_the_same_labels(own_run, prepare, fit):
    frame = own_log(3001)
    for rows in (own_log(3001, seed=1), frame.assign(ad_id=frame.ad_id[::-1].to_numpy())):
        with pytest.raises(dp.PipelineError, match="different rows"):
            dp.compare(own_run, fit(prepare(rows, weight="w"), max_steps=1))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_stands_alone_and_keeps_users_text_as_text(prepare, fit):
    hostile = "<script>alert(1)</script> $x^$"
    frame = own_log(3000).rename(columns={"ad_id": hostile}).assign(site="<script>")
    data = prepare(frame, categorical=[hostile])
    run = fit(data, no_report=False, epochs=4)
    report = Page((run.path / "report.html").read_text())
    assert all(source.startswith("data:") for source in report.sources) and len(report.sources) == 1
    assert report.text.index(hostile) < report.text.index("user_id")
    assert "share of them waiting for data" in report.text and any("±" in text for text in report.text)
    for page in (report, *(Page(shown._repr_html_()) for shown in (data, run, dp.evaluate(run, frame, by="site")))):
        assert "script" not in page.tags and "table" in page.tags
    assert [len(chart.lines) > 0 for chart in run.plot().axes] == [True] * 4


def test_slices_by_two_columns(own_run):
    rows = own_log(200, seed=3).assign(size=lambda frame: frame.ad_id % 2)
    slices = dp.evaluate(own_run, rows, by="site,size").slices
    assert {name: found["rows"] for name, found in slices.items()} == {
        f"{site} | {size}": count for (site, size), count in rows.groupby(["site", "size"]).size().items()
    }
    assert len(dp.evaluate(own_run, by="site,user_id").slices) > 100
