"""Counters in preprocessing: their values against a naive loop, however the rows arrive, and their choice."""

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.features.events import sorting
from tests.support import AS_READ, START, files_of, own_log, trending

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
COUNTED = {"event_delay": "10m", "counters": "item_id,user_id+item_id"}


def counters_of(data, split="train"):
    return data.arrays[split]["dense"][:, len(data.schema.scalars) :]


def naive_counters(rows, events, data):
    """`events` has the views of each row in a column of that name."""
    columns, found = data.schema.having("counter"), []
    delay, max_lag, spans = columns[0].timing
    times, views, clicks = (events[name].to_numpy() for name in ("time", "views", "label"))
    for row in rows.to_dict("records"):
        is_known = times < row["time"] - delay
        if not is_known.any() or row["time"] - delay - (end := times[is_known].max() + 1) > max_lag:
            found.append([np.nan] * sum(column.number_count for column in columns))
            continue
        prior, numbers = (clicks[is_known].sum() + 0.5) / (views[is_known].sum() + 1), []
        for column in columns:
            own = is_known & np.all([events[name].to_numpy() == row[name] for name in column.of], axis=0)
            for span in (*spans, np.inf):
                seen, clicked = (counts[own & (times >= end - span)].sum() for counts in (views, clicks))
                odds = (clicked / prior + 10) / ((seen - clicked) / (1 - prior) + 10)
                numbers += [np.log1p(seen), np.log1p(clicked), np.log(odds)]
            numbers += [*(np.log(end - times[own][[0, -1]]) if own.any() else [np.nan] * 2), 3]
        found.append(numbers)
    return np.array(found)


def assert_counted(data, rows, events=None):
    events = (rows if events is None else events).sort_values("time")
    expected = naive_counters(rows, events if "views" in events else events.assign(views=1), data)
    np.testing.assert_allclose(counters_of(data), expected, atol=1e-5)


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(sorting, "PARTITION_EVENTS", 300)
    monkeypatch.setattr(sorting, "MIN_READ_EVENTS", 1)


@pytest.mark.parametrize("delay", ["0", "10m", "1d"])
def test_unsorted_files_give_the_counts_of_a_naive_loop(delay, prepare, small_partitions):
    rows = trending(900).sample(frac=1, random_state=0)
    rows = rows[~rows.time.between(START + 300_000, START + 330_000)]  # The log pauses for longer than it may.
    data = prepare([rows[:300], rows[300:500], rows[500:]], **AS_READ | COUNTED | {"event_delay": delay})
    assert_counted(data, rows)


def test_an_event_counts_once_it_is_older_than_the_delay_and_not_a_second_sooner(prepare):
    rows = pd.DataFrame({"time": START + np.array([0, 5, 605, 606]), "item_id": list("baaa"), "label": [0, 1, 0, 0]})
    data = prepare(rows, event_delay="10m", counters="item_id", time="time", **AS_READ)
    np.testing.assert_allclose(np.expm1(counters_of(data)[:, 1]), [np.nan, np.nan, 0, 1], atol=1e-6)


def test_changing_a_later_label_never_changes_an_earlier_row(prepare):
    rows = trending(2000)
    moment, options = rows.time[1000], AS_READ | COUNTED
    flipped = rows.assign(label=np.where(rows.time >= moment, 1 - rows.label, rows.label))
    before, after = (counters_of(prepare(one, **options)) for one in (rows, flipped))
    is_earlier = (rows.time <= moment + 600).to_numpy()
    np.testing.assert_array_equal(before[is_earlier], after[is_earlier])
    assert (before[~is_earlier] != after[~is_earlier]).any(axis=1).all()


def test_rows_that_are_down_sampled_or_held_out_are_counted(prepare):
    rows = trending(900)
    whole = prepare(rows, **AS_READ | COUNTED)
    thinned = prepare(rows[:600], test=rows[600:], keep_negatives=0.3, **AS_READ | COUNTED)
    is_click = (rows.label[:600] == 1).to_numpy()
    assert thinned.rows["train"] < 450
    clicked = counters_of(thinned)[thinned.arrays["train"]["labels"] == 1]
    np.testing.assert_array_equal(clicked, counters_of(whole)[:600][is_click])
    np.testing.assert_array_equal(counters_of(thinned, "test"), counters_of(whole)[600:])


def test_extend_goes_on_counting_and_counts_rows_that_come_again_once(prepare, small_partitions):
    rows = trending(1500, days=10)
    data = prepare(rows[:900], **AS_READ | COUNTED)
    for first, end in ((800, 1200), (1200, 1500)):
        data = prepare(rows[first:end], extend=data)
        assert_counted(data, rows[first:end], rows)
    with pytest.raises(dp.PipelineError, match="have a delay of 10m"):
        prepare(rows[1200:], extend=data, event_delay="1h")


def test_extend_adds_counters_and_the_model_starts_from_its_earlier_scores(prepare, fit):
    rows = trending(3000)
    old = fit(prepare(rows[:2000]))
    data = prepare(rows[2000:], extend=old, **COUNTED)
    new = fit(data, init_from=old, schedule="frozen", max_steps=1)
    np.testing.assert_allclose(new.predict(rows[2500:]), old.predict(rows[2500:]), atol=1e-5)
    more = prepare(trending(500, 1, first_day=8), extend=new, counters="site")
    assert [column.of for column in more.schema.having("counter")] == [("item_id",), ("user_id", "item_id"), ("site",)]


def test_forgetting_drops_the_counts_of_ids_that_have_stopped_coming(prepare):
    first, later = trending(500, 2), trending(2000, 10, first_day=2)
    data = prepare(first.assign(item_id=first.item_id + 100), **AS_READ | COUNTED)
    kept, forgotten = (prepare(later, extend=data, forget_after=days) for days in (None, 2))
    sizes = [len(np.load(one.path / "encoder/counter-0.npy")) for one in (kept, forgotten)]
    assert sizes[1] < sizes[0] - 300


def test_a_row_that_is_logged_twice_is_one_event_unless_the_log_is_full_of_equal_rows(prepare, small_partitions):
    rows = trending(900)
    unclicked = rows[rows.label == 0][:2]
    repeated = pd.concat([rows, rows[100:101], unclicked.assign(label=1)])  # Two clicks came later than their views.
    events = rows.assign(label=rows.label | rows.index.isin(unclicked.index))
    assert_counted(prepare(repeated, **AS_READ | COUNTED), repeated, events)
    hourly = rows.assign(time=rows.time // 3600 * 3600, user_id=rows.user_id % 2).drop(columns="price")
    assert_counted(prepare(hourly, **AS_READ | COUNTED), hourly)


def test_a_row_of_several_impressions_counts_as_so_many(prepare):
    rows = trending(400).assign(views=np.arange(400) % 5 + 2)
    data = prepare(rows := rows.assign(label=rows.label * 2), label="label", impressions="views", **AS_READ | COUNTED)
    found = counters_of(data)[data.arrays["train"]["labels"] == 0]
    np.testing.assert_allclose(found, naive_counters(rows, rows, data), atol=1e-5)


def test_the_bytes_are_the_same_for_any_chunks_on_the_disk_and_on_a_cluster(prepare, small_partitions):
    from distributed import LocalCluster

    earlier = prepare(trending(600, 4), event_delay="10m", history="seen=item_id:3", per="user_id")
    text = trending(900, 4, first_day=4).to_csv(index=False)
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", dashboard_address=None, host="127.0.0.1"
    ) as cluster:
        for options in ({"event_delay": "10m"}, {"extend": earlier}):
            ways = {}, {"chunk_size": 3000, "work_memory": 0}, {"cluster": cluster.scheduler_address}
            first, *others = (files_of(prepare(text, **options | way).path) | {"manifest.json": b""} for way in ways)
            assert others == [first, first]


def test_the_counters_that_help_are_chosen_from_the_training_rows(prepare):
    rows = trending(12_000)
    chosen = [column.of for column in prepare(rows, event_delay="10m").schema.having("counter")]
    assert chosen[0] == ("item_id",) and ("site",) not in chosen and len(chosen) <= 3
    rows.loc[10_000:, "label"] = (rows.site == "a").astype(int)
    assert [column.of for column in prepare(rows, event_delay="10m").schema.having("counter")] == chosen


def test_a_saved_schema_gives_the_same_counters(prepare):
    data = prepare(rows := trending(900), **COUNTED)
    assert prepare(rows, schema=data.path / "schema.toml").fingerprint == data.fingerprint


def test_only_a_log_with_a_time_and_no_counters_is_told_of_them(prepare, capsys):
    for rows, options, count in (
        (trending(300), {}, 1),
        (trending(300), COUNTED, 0),
        (own_log(300).iloc[:, 1:], {}, 0),
    ):
        prepare(rows, quiet=False, **options)
        assert capsys.readouterr().out.count("--event-delay") == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event_delay": "10"}, "duration with its unit"),
        ({"event_delay": "-5m"}, "duration with its unit"),
        ({"counters": "item_id"}, "needs --event-delay"),
        ({"event_delay": "1h", "counters": "itemid+user_id"}, "Did you mean 'item_id'"),
        ({"event_delay": "1h", "counters": "price", "dense": "price"}, "takes categorical columns, unlike price"),
        ({"event_delay": "1h", "ignore": "time"}, "needs a label, a time column"),
    ],
)
def test_mistakes_are_explained(options, message, prepare):
    with pytest.raises(dp.PipelineError, match=message):
        prepare(trending(100), **options)
