"""Finding a log's time and its groups of rows, and cutting the splits by them."""

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from tests.support import START, assert_same_arrays, news, own_log, visits

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")


@pytest.fixture
def split(prepare):
    """The dataset of a frame, and each of the frame's rows' split. The rows are told by those that are held out."""

    def call(frame, **options):
        frame = frame.reset_index(drop=True)
        ignored = ",".join(["row", *filter(None, [options.pop("ignore", None)])])
        data = prepare(frame.assign(row=frame.index), keep="row", ignore=ignored, **options)
        splits = pd.Series("train", frame.index)
        for name in ("val", "test"):
            splits[pd.read_parquet(data.path / name / "kept.parquet").row.astype(int)] = name
        return data, splits

    return call


def assert_whole(splits, *columns):
    assert splits.groupby([np.asarray(column) for column in columns]).nunique().max() == 1
    assert splits.value_counts(normalize=True)[["val", "test"]].tolist() == pytest.approx([0.1, 0.1], abs=0.02)


def kinds(data):
    return [finding.kind for finding in data.findings]


@pytest.mark.parametrize("split_by", ["order", "random", "time"])
@pytest.mark.parametrize("ignore", [None, "user_id"])
def test_a_stated_group_stays_whole_for_any_chunk_size(split, split_by, ignore):
    frame, options = (
        visits(1500).drop(columns="session_id"),
        {"group": "user_id", "split_by": split_by, "ignore": ignore},
    )
    data, splits = split(frame, **options)
    assert_whole(splits, frame.user_id)
    assert_same_arrays(split(frame, chunk_size=5000, work_memory=0, **options)[0], data)
    assert "groups, whose rows share their user_id" in str(data.summary())


def test_rows_with_no_group_are_independent_and_counted_rows_stay_with_their_clicks(split, prepare):
    frame = visits(1000).drop(columns="time").assign(session_id=lambda rows: rows.session_id.where(rows.index < 300))
    assert_whole(
        split(frame, group="session_id", split_by="random")[1], frame.session_id.fillna(frame.index.to_series())
    )
    data = prepare(frame.assign(shown=3, price=frame.index), impressions="shown", group="session_id", split_by="random")
    for arrays in data.arrays.values():
        assert set(pd.Series(arrays["weights"]).groupby(arrays["dense"][:, 0]).sum()) == {3}


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


@pytest.mark.parametrize("split_by", [None, "random"])
@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        (shuffled, {}, "share their session_id."),
        (shuffled, {"ignore": "session_id"}, "share their session_id."),
        (lambda rows: shuffled(rows).rename(columns={"session_id": "cart"}), {}, "share their cart and their label"),
        (
            lambda rows: rows.drop(columns="session_id"),
            {"chunk_size": 3000},
            "follow each other and share their user_id",
        ),
    ],
)
def test_visits_are_found_and_stay_whole(split, split_by, change, options, said):
    rows = visits(1500).drop(columns="time")
    data, splits = split(changed := change(rows), split_by=split_by, **options)
    assert_whole(splits, rows.session_id[changed.index])
    assert said in str(data.summary()) and "split" not in kinds(data)


@pytest.mark.parametrize("split_by", [None, "random"])
def test_copies_stay_together_and_are_held_out_as_often_as_other_rows(split, split_by):
    rows = visits(3000, size=1).drop(columns=["time", "session_id"])
    frame = shuffled(pd.concat([rows, *[rows[rows.label == 1]] * 3]))
    data, splits = split(frame, split_by=split_by)
    assert_whole(splits, frame.index)
    assert data.summary().splits["click rate"].tolist() == pytest.approx([frame.label.mean()] * 3, abs=0.07)
    assert "copies of one row" in str(data.summary())


def test_rows_that_are_equal_by_chance_are_no_groups(prepare):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({name: random.integers(0, 40, 5000) for name in ("ad_id", "site_id")})
    for labels in (frame.ad_id % 2, random.integers(0, 2, 5000)):
        assert "places" not in prepare(frame.assign(label=labels)).arrays["train"]
    assert "places" not in prepare(visits(500).drop(columns="time"), group="none").arrays["train"]


def test_a_file_that_is_merely_sorted_is_split_at_random_as_asked_with_a_warning(split):
    frame = visits(3000, size=1).drop(columns=["time", "session_id"]).assign(user_id=np.arange(3000) // 30)
    data, splits = split(frame, split_by="random")
    assert splits.groupby(frame.user_id).nunique().mean() > 2 and "places" not in data.arrays["train"]
    assert "--group user_id" in data.findings[0].message


@pytest.mark.parametrize("unit", [1, 86400])
def test_the_latest_rows_are_held_out_whatever_the_order_of_the_file(split, unit):
    frame = shuffled(visits(2000, days=7)).drop(columns="session_id").assign(time=lambda rows: rows.time // unit * unit)
    data, splits = split(frame)
    times = frame.time.groupby(splits.to_numpy()).agg(["min", "max"])
    assert times["max"]["train"] < times["min"]["val"] <= times["max"]["val"] < times["min"]["test"]
    assert "runs in time, by its column time" in str(data.summary()) and "split" not in kinds(data)
    stored = data.arrays["val"]["places"] + data.manifest["cut"]["origin"]
    assert stored.tolist() == frame.time[(splits == "val").to_numpy()].tolist()


def test_a_visit_that_takes_time_goes_where_it_began_and_a_row_with_no_time_is_trained_on(split):
    frame = visits(1500).assign(time=lambda rows: rows.time + rows.groupby("session_id").cumcount() * 7200)
    frame.loc[frame.session_id == frame.session_id.iloc[-1], "time"] = np.nan
    splits = split(frame)[1]
    assert_whole(splits, frame.session_id)
    began = frame.groupby("session_id").time.transform("min")
    assert began[splits == "train"].max() < began[splits == "val"].min() and splits.iloc[-1] == "train"


def test_a_date_that_belongs_to_a_user_or_to_the_clicks_is_not_the_time_of_the_log(prepare):
    frame = visits(2000, size=1).drop(columns="session_id")
    signed_up, timeless = START - frame.user_id * 7919 % 1000 * 86400, frame.drop(columns="time")
    for rows, reason in (
        (timeless.assign(created_at=signed_up), "as each user_id has just one"),
        (frame.assign(time=frame.time.where(frame.label == 1)), "as many rows have none"),
        (frame.assign(time=frame.time.where(frame.index < 100, START)), "as most rows have the same"),
    ):
        assert (data := prepare(rows)).manifest["cut"]["time"] is None and reason in str(data.summary())
    assert prepare(timeless.assign(birth_date=frame.time)).manifest["cut"]["time"] is None
    both = frame.assign(created_at=signed_up, time=frame.time // 86400 * 86400)
    for rows in (both.sort_values("created_at"), shuffled(both)):
        assert prepare(rows[rows.columns[::-1]]).manifest["cut"]["time"] == "time"


@pytest.mark.parametrize(("days", "empty_share"), [(3, 0), (14, 0), (14, 0.03)])
def test_a_few_dates_or_some_empty_ones_still_tell_the_latest_rows(split, days, empty_share):
    rows = visits(6000, size=1, days=days).drop(columns="session_id").rename(columns={"time": "shown_at"})
    rows = shuffled(rows.assign(device_id=rows.index % 2, shown_at=rows.shown_at // 86400 * 86400))
    rows = rows.reset_index(drop=True).assign(shown_at=lambda own: own.shown_at.where(own.index >= 6000 * empty_share))
    splits = split(rows)[1]
    assert rows.shown_at[splits == "train"].max() <= rows.shown_at[splits != "train"].min()
    assert splits.value_counts(normalize=True).tolist() == pytest.approx([0.8, 0.1, 0.1], abs=0.05)


@pytest.mark.parametrize("name", ["pages_per_session", "session_id"])
def test_a_number_that_comes_back_all_through_the_log_is_no_visit(prepare, name):
    rows = visits(3000, size=1).drop(columns="session_id")
    data = prepare(rows.assign(**{name: np.random.default_rng(0).integers(0, 200, 3000)}))
    assert (data.manifest["cut"]["time"], data.manifest["cut"]["groups"]) == ("time", "")


def test_groups_that_go_on_all_through_the_log_cannot_be_cut_by_time_too(prepare):
    data = prepare(visits(1500), group="user_id")
    assert data.manifest["cut"]["time"] is None and "With each user_id kept whole, many" in str(data.findings)


@pytest.mark.parametrize("split_by", ["random", "order"])
def test_a_split_that_was_asked_for_and_mixes_the_times_says_so(prepare, split_by):
    with pytest.warns(dp.PipelineWarning, match=f"Under --split-by {split_by}, many training rows are later by time"):
        data = prepare(shuffled(visits(500)), split_by=split_by)
    assert data.manifest["cut"]["time"] is None and "session_id" in data.manifest["cut"]["groups"]


def test_given_files_are_followed_as_they_were_cut(prepare):
    rows = visits(1500)
    later, drawn = rows.index >= 3600, np.random.default_rng(0).random(len(rows)) < 0.2

    def given(held_out, *dropped):
        frame = rows.drop(columns=list(dropped))
        return prepare(frame[~held_out], val=frame[held_out])

    assert given(later).manifest["cut"]["time"] == "time" and "split" not in kinds(given(later))
    assert "user_id" in given(later, "time", "session_id").manifest["cut"]["groups"]
    assert "places" not in given(drawn, "time", "session_id").arrays["train"]
    leaking = given(drawn, "time")
    assert "places" not in leaking.arrays["train"] and "in a group with training rows" in str(leaking.findings)


def test_a_log_with_a_time_is_never_advised_to_split_at_random(prepare):
    frame = visits(1000, size=1)
    with pytest.warns(dp.PipelineWarning, match="one class only") as warnings:
        prepare(frame.assign(label=frame.label * (frame.index < 800)))
    assert not any("random" in str(warning.message) for warning in warnings)


def test_ids_that_come_and_go_are_no_cause_for_a_warning(prepare):
    assert not prepare(news(3000)).findings


def test_the_kaggle_split_and_the_shuffle_ignore_the_groups(prepare):
    frame = shuffled(visits(500)).drop(columns="time")
    found, independent = (prepare(frame, split="kaggle", group=group) for group in (None, "none"))
    assert_same_arrays(found, independent)
    assert "places" in found.arrays["train"]


def test_an_extension_is_cut_as_its_dataset_was(prepare):
    first = prepare(visits(500), group="user_id", split_by="random")
    cut = prepare(visits(500, seed=1), extend=first).manifest["cut"]
    assert "user_id" in cut["groups"] and cut["time"] is None
    assert prepare(visits(500, seed=1), extend=first, split_by="time", group="none").manifest["cut"]["time"] == "time"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"group": "sesion_id"}, "Did you mean 'session_id'"), ({"group": "user_id", "split": "kaggle"}, "Leave out")],
)
def test_a_group_that_cannot_be_honoured_is_refused(prepare, options, message):
    with pytest.raises(dp.PipelineError, match=message):
        prepare(visits(100), **options)


@pytest.mark.parametrize(
    ("dropped", "remedy"), [([], "labels of the whole period have arrived"), (["when"], "--split-by random")]
)
def test_only_a_log_with_no_time_is_advised_a_random_split_for_a_constant_outcome(prepare, dropped, remedy):
    frame = own_log(1000).drop(columns=dropped).assign(paid=lambda rows: (rows.index >= 900).astype(int))
    (message,) = [one.message for one in prepare(frame, label="clicked,paid").findings if one.columns == ("paid",)]
    assert remedy in message and ("--split-by random" in message) == bool(dropped)
