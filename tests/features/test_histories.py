"""Histories that --per builds from earlier rows."""

import warnings

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.features.events import sorting
from dlrm_pipeline.features.histories import building as histories
from dlrm_pipeline.options.preprocessing import ReadOptions
from tests.support import files_of, own_log

LENGTH = 4
BUILT = {"history": f"seen=item:{LENGTH}", "per": "user", "time": "at", "categorical": "user,item", "min_count": 1}
IN_ORDER = {**BUILT, "split": "100/0/0", "randomize": "none"}


def events(rows, seed=0, first_hour=0, hours=60):
    """Unsorted, with many equal times. Each row has an item of its own, so an item in a history names its row."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "label": random.integers(0, 2, rows),
            "user": [f"u{user}" for user in random.zipf(1.3, rows) % 40],
            "item": [f"i{seed}-{row}" for row in range(rows)],
            "at": pd.Timestamp("2024-03-01") + pd.to_timedelta(first_hour + random.integers(0, hours, rows), "h"),
        }
    )


def expected(rows, log):
    clicks = log[log.label == 1].sort_values("at", kind="stable")
    return [
        list(clicks.item[(clicks.user == user) & (clicks["at"] < at)][-LENGTH:])
        for user, at in rows[["user", "at"]].values
    ]


def encoded(data, rows, labelled=False):
    encoder = RowEncoder(data.encoder, labelled)
    return np.concatenate([block.arrays["sparse"] for block in encoder.encode(encoder.open(rows, ReadOptions()))])


def slots(data, name):
    return data.schema.arrays["sparse"].columns[name]


def ids(data, lists):
    """The ids of these lists of items, padded as histories are."""
    items = sorted({item for values in lists for item in values})
    found = encoded(data, pd.DataFrame({"user": "nobody", "item": items, "at": pd.Timestamp("2030-01-01")}))
    id_of = dict(zip(items, found[:, slots(data, "item").start], strict=True))
    return [[id_of[item] for item in values] + [0] * (LENGTH - len(values)) for values in lists]


def stored(data, split, name="seen"):
    return np.load(data.path / split / "sparse.npy")[:, slots(data, name)].tolist()


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(sorting, "PARTITION_EVENTS", 150)
    monkeypatch.setattr(sorting, "MIN_READ_EVENTS", 1)


def test_no_row_sees_itself_or_its_future(prepare, small_partitions):
    log = events(900)
    data = prepare([log[:200], log[200:500], log[500:]], **IN_ORDER)
    row_of = {id_: row for row, (id_,) in enumerate(stored(data, "train", "item"))}
    pairs = [(row, row_of[id_]) for row, history in enumerate(stored(data, "train")) for id_ in history if id_]
    seeing, seen = (log.iloc[list(rows)].reset_index() for rows in zip(*pairs, strict=True))
    assert len(pairs) > 2000 and (seen["at"] < seeing["at"]).all()
    assert (seen.user == seeing.user).all() and seen.label.all()
    assert stored(data, "train") == ids(data, expected(log, log))


def test_held_out_files_take_part(prepare):
    log = events(600)
    parts = {"train": log[:300], "val": log[300:450], "test": log[450:]}
    data = prepare(
        parts["train"], val=parts["val"], test=parts["test"], **IN_ORDER | {"min_count": None}, hash_size=10**6
    )
    for split, rows in parts.items():
        assert stored(data, split) == ids(data, expected(rows, log))


def test_thinning_and_a_random_split_change_no_history(prepare):
    log = events(600)
    data = prepare(log, **BUILT | {"min_count": None}, hash_size=10**8, keep_negatives=0.3, split_by="random")
    wanted = dict(
        zip((own for own, *_ in ids(data, log[["item"]].values.tolist())), ids(data, expected(log, log)), strict=True)
    )
    assert data.record.downsampled_rows > 0 and data.rows["val"] > 40
    for split in ("train", "val", "test"):
        assert stored(data, split) == [wanted[own] for (own,) in stored(data, split, "item")]


def test_an_item_does_not_count_again_in_the_histories_of_later_rows(prepare):
    data = prepare(events(300), **IN_ORDER)
    assert set(data.encoder.counts("item")[2:]) == {1}


def test_rows_without_a_user_or_a_time_have_no_history_and_join_none(prepare):
    log = events(300)
    log.loc[::7, "user"], log.loc[::11, "at"] = None, pd.NaT
    with pytest.warns(UserWarning, match="67 rows lack their user or their time"):
        data = prepare(log, **IN_ORDER)
    assert stored(data, "train") == ids(data, expected(log, log.dropna()))


def test_scoring_uses_the_latest_history_unless_the_row_has_its_own(prepare):
    log = events(500)
    data = prepare(log, **IN_ORDER)
    rows = pd.DataFrame({"user": ["u1", "u2", "new"], "item": "i0-1", "at": pd.Timestamp("2025-01-01")})
    latest = ids(data, expected(rows, log))
    for given in (rows, rows.assign(at=None)):
        assert encoded(data, given)[:, slots(data, "seen")].tolist() == latest and all(latest[0])
    own = encoded(data, rows.assign(seen=["i0-5|i0-6", "", ""]))[:, slots(data, "seen")].tolist()
    assert own == [*ids(data, [["i0-5", "i0-6"]]), *latest[1:]]


def test_raw_rows_from_the_past_see_no_saved_item_from_their_future(prepare):
    log = events(500)
    data = prepare(log, **IN_ORDER)
    saved = log[log.label == 1].sort_values("at", kind="stable").groupby("user").tail(LENGTH)
    with pytest.warns(UserWarning, match="rows are older than their user's last saved items"):
        found = encoded(data, log, labelled=True)
    assert found[:, slots(data, "seen")].tolist() == ids(data, expected(log, saved))
    with pytest.warns(UserWarning, match="500 labelled rows have no time"):
        assert not encoded(data, log.assign(at=None), labelled=True)[:, slots(data, "seen")].any()


def test_extend_continues_the_histories(prepare, small_partitions):
    days = [events(300, seed, first_hour=60 * seed) for seed in range(3)]
    data = prepare(days[0], **IN_ORDER)
    for day in days[1:]:
        data = prepare(day, extend=data, split="100/0/0", randomize="none")
    assert stored(data, "train") == ids(data, expected(days[2], pd.concat(days)))
    at_once = prepare(days, **IN_ORDER)
    assert files_of(data.path / "encoder")["history-0.npy"] == files_of(at_once.path / "encoder")["history-0.npy"]


def test_rows_that_were_held_out_yesterday_enter_the_histories_once(prepare):
    first, second = events(300), events(20, seed=1, first_hour=60)
    with warnings.catch_warnings(action="ignore"):
        earlier = prepare(first, val=second, **IN_ORDER)
    with pytest.warns(UserWarning, match="positive rows are in the saved seen already"):
        data = prepare(second, extend=earlier, split="100/0/0")
    assert files_of(data.path / "encoder")["history-0.npy"] == files_of(earlier.path / "encoder")["history-0.npy"]


@pytest.mark.parametrize("task", ["merged", "_fill_chunk"])
def test_an_interrupted_job_goes_on_to_the_same_bytes(task, tmp_path, small_partitions, monkeypatch):
    log, calls, original = events(600), [], getattr(histories, task)
    inputs, options = [log[:200], log[200:400], log[400:]], {**BUILT, "quiet": True, "threads": 1}

    def interrupted_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return original(*arguments)

    whole = dp.preprocess(inputs, tmp_path / "whole", **options)
    monkeypatch.setattr(histories, task, interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        dp.preprocess(inputs, tmp_path / "data", work_memory=0, **options)
    assert files_of(dp.preprocess(inputs, tmp_path / "data", work_memory=0, **options).path) == files_of(whole.path)
    assert len(calls) == 1 + {"merged": 4, "_fill_chunk": 3}[task]


def test_a_cluster_gives_the_same_bytes(prepare, small_partitions):
    from distributed import LocalCluster

    earlier, log = prepare(events(200), **BUILT), events(400, seed=1, first_hour=60)
    with LocalCluster(
        n_workers=1, processes=False, dashboard_address=None, protocol="tcp", host="127.0.0.1"
    ) as cluster:
        found = prepare([log[:200], log[200:]], extend=earlier, cluster=cluster.scheduler_address)
    assert files_of(found.path) == files_of(prepare([log[:200], log[200:]], extend=earlier).path)


def test_built_histories_have_the_attributes_that_given_ones_would(prepare, tmp_path):
    log = events(200)
    log[["item"]].assign(brand=[f"b{row % 9}" for row in range(200)]).to_csv(tmp_path / "items.csv", index=False)
    options = IN_ORDER | {"join": f"{tmp_path / 'items.csv'}:item", "min_count": None, "hash_size": 10**6}
    built = prepare(log, **options)
    given = prepare(log.assign(seen=["|".join(items) for items in expected(log, log)]), **options | {"per": None})
    assert stored(built, "train", "seen.brand") == stored(given, "train", "seen.brand")
    assert (np.array(stored(built, "train", "seen.brand")) > 0).sum() == np.count_nonzero(stored(built, "train")) > 0


def test_a_schema_that_adds_a_history_to_an_extension_fills_it_as_the_flags_do(prepare, tmp_path):
    rows = own_log(600).assign(when=np.arange(600) * 60 + 1_700_000_000)[["when", "user_id", "site", "clicked"]]
    first = prepare(rows[:300], time="when")
    by_flags = prepare(rows[300:], extend=first, history="past=site:3", per="user_id")
    by_schema = prepare(rows[300:], extend=first, schema=by_flags.path / "schema.toml")
    assert by_flags.train.sparse[:, by_flags.schema.feature("past").slots].any()
    np.testing.assert_array_equal(by_schema.train.sparse, by_flags.train.sparse)
    by_schema.encoder.load()
