"""Vocabularies across days: counts that add up, forgotten ids, and added columns."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.encoding.value_text import value_texts
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.preprocessing import frequency_filter as admission
from tests.support import AS_READ, files_of, own_log

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
WHOLE = {"split": "100/0/0", "randomize": "none"}


def day(values):
    return pd.DataFrame({"label": np.arange(len(values)) % 2, "site": values})


def ids_by_value(data, column="site"):
    ids = 2 + np.flatnonzero(data.encoder.keys(column))
    return dict(zip(next(value_texts(data.encoder, column, [ids])), ids.tolist(), strict=True))


@pytest.mark.parametrize("forget_after", [None, 1, 3])
def test_many_days_agree_with_counting_in_python(prepare, forget_after):
    random, data = np.random.default_rng(0), None
    counts, last_seen, ids, most_in_use = Counter(), {}, {}, 0
    for number in range(9):
        values = [f"site-{value}" * (1 + value % 2) for value in random.integers(5 * number, 5 * number + 30, 40)]
        options = {"extend": data, "forget_after": forget_after} if data else {"min_count": 3, "categorical": "site"}
        data = prepare(day(values), **WHOLE, **options)
        counts.update(values)
        last_seen |= dict.fromkeys(values, number)
        for value in [value for value in counts if number - last_seen[value] >= (forget_after or 99)]:
            del counts[value]
        old, ids = ids, ids_by_value(data)
        assert {value: data.encoder.counts("site")[ids[value]] for value in ids} == {
            value: count for value, count in counts.items() if count >= 3
        }
        assert all(ids[value] == old[value] for value in ids.keys() & old.keys())
        assert data.arrays["train"]["sparse"].ravel().tolist() == [ids.get(value, 1) for value in values]
        most_in_use = max(most_in_use, len(ids))
        assert data.encoder.table_sizes == [max(ids.values(), default=1) + 1] and max(ids.values()) <= most_in_use + 1


def test_a_steady_value_gets_an_id_through_a_flood_of_values_that_come_once(prepare, monkeypatch):
    monkeypatch.setattr(admission, "MIN_CANDIDATE_ROOM", 50)
    monkeypatch.setattr(admission, "_CODES_AT_ONCE", 64)
    stale = [f"old{number}" for number in range(50)] * 5
    data = prepare(day(stale), min_count=6, categorical="site", **WHOLE)
    for number in range(5):
        data = prepare(day(["steady"] * 2 + [f"{number}-{other}" for other in range(300)]), extend=data, **WHOLE)
        assert len(data.encoder.array("candidates-0.npy")) == 50
    assert list(ids_by_value(data)) == ["steady"]


def test_a_dataset_is_not_up_to_date_if_only_the_earlier_counts_differ(prepare, tmp_path):
    once, twice = (prepare(day(["a"] * 3 + ["b"] * count), min_count=3, **WHOLE) for count in (1, 2))
    dp.preprocess(day(["a", "b"]), tmp_path / "next", extend=once, quiet=True, **WHOLE)
    with pytest.raises(dp.PipelineError, match="already holds"):
        dp.preprocess(day(["a", "b"]), tmp_path / "next", extend=twice, quiet=True, **WHOLE)


def test_forgetting_needs_a_vocabulary_to_extend(prepare):
    with pytest.raises(dp.PipelineError, match="Add --extend"):
        prepare(day(["a", "b"]), forget_after=2)
    with pytest.raises(dp.PipelineError, match="Hashed"):
        prepare(day(["a", "b"]), extend=prepare(day(["a", "b"]), hash_size=9, **WHOLE), forget_after=2)


def test_extend_adds_the_columns_that_flags_name(prepare):
    log = own_log(300)
    first = prepare(log.drop(columns=["site", "price"]), ignore="ad_id,w", list="tags:3", **AS_READ)
    flags = {"categorical": "site,ad_id", "dense": "price", "list": "tags:3", **WHOLE}
    second = prepare(log, extend=first, **flags)
    assert [column.name for column in second.schema.inputs] == ["when", "user_id", "ad_id", "tags", "site", "price"]
    assert ids_by_value(second, "user_id") == ids_by_value(first, "user_id")
    assert sorted(ids_by_value(second)) == sorted(set(log.site))
    np.testing.assert_array_equal(second.arrays["train"]["dense"][:, 0], log.price.astype(np.float32))
    assert prepare(log, extend=second, **flags).schema == second.schema
    assert prepare(log, extend=first, schema=second.path / "schema.toml", **WHOLE).schema == second.schema
    for change in ({"dense": "user_id"}, {"list": "tags:4"}, {"list": "tags:3:last"}, {"missing": "?"}):
        with pytest.raises(dp.PipelineError, match="--extend can add inputs"):
            prepare(log, extend=second, **change)


LONG = ["https://example.org/a?b=1", 'say "hi", twice', "naïve café", "123456789012", "-12345678", "exactly8", "é"]


@pytest.mark.parametrize("form", ["csv", "decomposed csv", "parquet", "jsonl", "frame", "category"])
def test_the_encoder_keeps_the_text_of_long_values(prepare, tmp_path, form):
    frame = day(["a"] * 200 + LONG + ["  123456789012.0 "])
    frame["user_id"] = np.arange(len(frame)) % 3 * 10**11 + 7
    frame["tags"], frame["title"] = "short|much longer tag", "Extraordinarily, so"
    path = tmp_path / "log"
    if form == "parquet":
        frame.to_parquet(path)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        path.write_text(frame.to_csv(index=False).replace("é", "e\u0301" if form == "decomposed csv" else "é"), "utf-8")
    given = {"frame": frame, "category": frame.astype({"site": "category", "user_id": "category"})}.get(form, path)
    data = prepare(given, categorical="site,user_id", list="tags:2", text="title:2", **AS_READ)
    assert {name: set(ids_by_value(data, name)) for name in frame.columns[1:]} == {
        "site": {"a", *LONG},
        "user_id": {"7", "100000000007", "200000000007"},
        "tags": {"short", "much longer tag"},
        "title": {"extraordinarily", "so"},
    }


def test_text_and_candidates_do_not_depend_on_how_the_work_is_divided(prepare):
    random = np.random.default_rng(1)
    tags = ["|".join(f"a-long-tag-{tag}" for tag in random.integers(0, 400, 3)) for _ in range(300)]
    text, options = day(tags).to_csv(index=False), {"list": "site:3", "min_count": 2}
    whole, parts = prepare(text, **options), prepare(text, chunk_size=900, work_memory=0, **options)
    assert whole.encoder.archive == ["candidates-0.npy", "learned-0.npy", "text-0-bytes.npy", "text-0-offsets.npy"]
    assert files_of(whole.path / "encoder") == files_of(parts.path / "encoder")


def test_short_values_need_no_files_of_text(data):
    assert not [name for name in data.encoder.archive if name.startswith("text")]


def test_an_extension_says_how_its_vocabularies_changed(prepare, capsys):
    first = prepare(day(["a", "a", "b", "b", "c"]), **AS_READ)
    data = prepare(day(["c", "d"]), extend=first, forget_after=1, quiet=False, **WHOLE)
    assert "got an id: 1. Values that were forgotten: 2." in capsys.readouterr().out
    assert ids_by_value(data) == {"d": 2, "c": 4}


def test_a_given_history_does_not_decide_which_of_the_rows_own_items_are_rare(prepare):
    frame = day(["clicked", "usual", "usual", "usual"]).assign(seen=["", *["clicked|elsewhere"] * 3])
    data = prepare(frame, history="seen=site:2", categorical="site", **AS_READ | {"min_count": 3})
    assert set(ids_by_value(data)) == {"usual", "elsewhere"}


def test_forgetting_drops_absent_users_histories_and_keeps_weekdays(prepare):
    def log(number):
        users = ["steady", f"user{number}", f"user{number}", "steady"]
        return day(list("abab")).assign(user=users, when=[f"2024-03-0{number + 4} 1{hour}:00" for hour in range(4)])

    flags = {"history": "seen=site:1", "per": "user", "categorical": "site,user", "time": "when"} | WHOLE
    data = prepare(log(0), **flags)
    for number in (1, 2, 3):
        data = prepare(log(number), extend=data, forget_after=2, **flags)
    (events,) = data.encoder.enrichers["history"].events.values()
    assert set(ids_by_value(data, "user")) == {"steady", "user2", "user3"}
    assert sorted(events["key"]) == sorted(mix_array(data.encoder.keys("user")))
    assert set(ids_by_value(data, "when.weekday")) == set("0123")
    with pytest.raises(dp.PipelineError, match="--extend can add inputs"):
        prepare(log(4), extend=data, **flags | {"history": "seen=user:1", "per": "site"})
