"""What a notebook shows: decoded rows, charts, and one progress bar."""

import signal
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.base import console
from tests.support import AS_READ, SMALL, own_log


def test_head_gives_back_the_rows_that_were_read(prepare):
    frame = own_log(300).assign(spent=np.arange(300) / 4, vector=[[row, 0.5] for row in range(300)])
    frame.loc[1, "site"] = None
    options = {"label": "clicked", "target": "spent", "weight": "w", "list": "tags:3", "vector": "vector"}
    data = prepare(frame, **options, **AS_READ)
    head, frame = data.train.head(50), frame[:50]
    times = pd.to_datetime(frame.when).dt
    expected = frame.drop(columns="when").assign(tags=[list(filter(None, own.split("|"))) for own in frame.tags])
    expected = expected.assign(**{"when.hour": times.hour, "when.weekday": times.weekday})
    expected = expected.astype(dict.fromkeys(("user_id", "ad_id", "when.hour", "when.weekday"), str))
    pd.testing.assert_frame_equal(
        head.assign(vector=head.vector.map(list)), expected, check_dtype=False, check_like=True
    )
    assert len(data.train.head()) == 5 and len(data.train.head(999)) == 300 and list(data.val.head()) == list(head)


def test_head_marks_the_values_that_have_no_text(prepare):
    frame = pd.DataFrame({"label": [0, 1, 0], "site": ["a", "b", "a"]})
    assert prepare(frame, **AS_READ | {"min_count": 2}).train.head().site.tolist() == ["a", "(rare or unseen)", "a"]
    hashed = prepare(frame, **AS_READ | {"min_count": None}, hash_size=9).train
    assert hashed.head().site.tolist() == [f"(id {number})" for number in hashed.sparse[:, 0]]


def test_a_comparison_draws_each_runs_curve_under_its_name(own_data, own_run, tmp_path):
    other = dp.train(own_data, tmp_path / "_a $\\b$", **SMALL | {"epochs": 1})
    figure = dp.compare(own_run, other, baseline=True).plot()
    for chart, column in zip(figure.axes, ("val_loss", "val_auc"), strict=True):
        assert [list(line.get_ydata()) for line in chart.lines] == [
            list(run.history[column]) for run in (own_run, other)
        ]
        assert [text.get_text() for text in chart.get_legend().texts] == ["own-run", "_a $\\b$"]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_importance_draws_itself_and_stays_a_series(own_run):
    importance = own_run.importance()
    (chart,) = importance.plot().axes
    assert [bar.get_width() for bar in chart.patches] == importance.tolist()
    assert [label.get_text() for label in chart.get_yticklabels()] == importance.index.tolist()
    assert importance._repr_png_().startswith(b"\x89PNG") and importance.idxmax() == importance.index[0]
    assert len(importance.plot.bar(ax=importance.plot().subplots()).patches) == len(importance)


@pytest.fixture
def bars(monkeypatch):
    """Pretends to be in a notebook, and gives the class of its bars."""
    monkeypatch.setitem(sys.modules, "ipykernel", mock.Mock())
    monkeypatch.setattr(console, "_bar_class", mock.Mock())
    return console._bar_class.return_value


def test_a_search_shows_one_bar_and_its_result(own_data, fit, bars, capsys):
    fit(own_data, trials=3, quiet=False)
    lines = capsys.readouterr().out.splitlines()
    assert bars.call_count == bars.return_value.close.call_count == 1 and bars.return_value.reset.call_count > 1
    assert len(lines) <= 6 and any(line.startswith("Test, ") for line in lines)


def test_an_interrupted_run_still_says_how_to_go_on(own_data, fit, bars, capsys):
    with pytest.raises(KeyboardInterrupt):
        fit(own_data, quiet=False, callback=lambda row: signal.raise_signal(signal.SIGINT))
    assert capsys.readouterr().out.endswith("--resume\n")
