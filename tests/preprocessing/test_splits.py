import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import dlrm_pipeline as dp
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.permutation import permute, stream_key
from dlrm_pipeline.preprocessing.shuffle import Shuffle
from dlrm_pipeline.preprocessing.splits import Destinations, SplitRule, Splitter
from tests.support import numbered, own_log

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")


def numbers(data):
    return {split: arrays["dense"][:, 0].astype(int).tolist() for split, arrays in data.arrays.items()}


@given(st.integers(1, 9000), st.integers(0, 2**32))
def test_permute_is_one_to_one_and_can_be_taken_in_parts(size, seed):
    key = stream_key(seed, "test")
    whole = permute(np.arange(size), size, key)
    assert sorted(whole) == list(range(size))
    assert permute(np.arange(size // 2, size), size, key).tolist() == whole[size // 2 :].tolist()


def test_all_orders_of_a_few_rows_are_equally_likely():
    orders = Counter(tuple(permute(np.arange(3), 3, stream_key(seed, "test"))) for seed in range(240))
    assert set(orders) == set(itertools.permutations(range(3)))
    assert scipy.stats.chisquare(list(orders.values())).pvalue > 0.001


def test_a_rows_place_says_nothing_of_its_origin_or_its_neighbours():
    places = permute(np.arange(100_003), 100_003, stream_key(0, "test"))
    for first, second in ((np.arange(100_003), places), (places[:-1], places[1:])):
        assert scipy.stats.chisquare(np.histogram2d(first, second, 20)[0].ravel()).pvalue > 0.001


@given(
    st.integers(20, 400),
    st.sampled_from(["80/10/10", "50/50/0", "0.7/0/0.3", "kaggle"]),
    st.sampled_from(["total", "day", "none"]),
    st.booleans(),
)
def test_every_row_lands_once_and_whole(prepare, rows, split, randomize, at_random):
    split_by = "random" if at_random and split != "kaggle" else "order"
    data = prepare(
        numbered(rows),
        dense="amount",
        split=split,
        split_by=split_by,
        randomize=randomize,
        chunk_size=900,
        hash_size=10**6,
    )
    assert sorted(itertools.chain(*numbers(data).values())) == list(range(rows))
    sites = set()
    for name, own in numbers(data).items():
        assert data.arrays[name]["labels"].tolist() == [number % 3 % 2 for number in own]
        sites |= {(number % 7, site) for number, site in zip(own, data.arrays[name]["sparse"][:, 0], strict=True)}
        assert own == sorted(own) or (name == "train" and randomize != "none")
    assert len(sites) == 7


def test_total_moves_rows_and_follows_the_seed(prepare):
    first, again, other = (numbers(prepare(numbered(1009), seed=seed))["train"] for seed in (0, 0, 1))
    assert first == again != other
    assert sorted(first) == list(range(807)) and np.mean(np.array(first) == np.arange(807)) < 0.02


def test_kaggle_split_and_days_follow_the_reference(prepare):
    found, days = (
        numbers(prepare(numbered(1010), split="kaggle", randomize="day")),
        np.array_split(np.arange(1010), 7),
    )
    test, val = np.array_split(days[6], 2)
    assert (found["test"], found["val"]) == (test.tolist(), val.tolist())
    for day in days[:6]:
        stored = found["train"][day[0] : day[-1] + 1]
        assert sorted(stored) == day.tolist() != stored


def test_last_file_takes_days_in_natural_order(prepare, tmp_path):
    for day in range(11):
        numbered(121)[day * 11 :][:11].to_csv(tmp_path / f"day_{day}.gz", index=False)
    for inputs in (sorted(tmp_path.glob("day_*")), str(tmp_path / "day_*")):
        found = numbers(prepare(inputs, split="last-file", randomize="none"))
        assert found == {"train": list(range(110)), "test": list(range(110, 116)), "val": list(range(116, 121))}


def test_given_validation_and_test_files_are_not_fitted_on(prepare):
    frame = numbered(100)
    data = prepare(frame[:60], val=frame[60:90].assign(site="only here"), test=frame[90:], randomize="none")
    assert numbers(data) == {"train": list(range(60)), "val": list(range(60, 90)), "test": list(range(90, 100))}
    assert set(data.arrays["val"]["sparse"].ravel()) == {1}


def test_a_time_split_puts_later_rows_later(prepare):
    frame = own_log(1000).sample(frac=1, random_state=0, ignore_index=True).assign(price=np.arange(1000))
    found = numbers(prepare(frame, split_by="time", chunk_size=5000))
    train, val, test = (pd.to_datetime(frame.when[rows]) for rows in found.values())
    assert train.max() < val.min() and val.max() < test.min()
    assert [len(train), len(val), len(test)] == [800, 100, 100]


def test_thinning_touches_only_unclicked_training_rows(prepare):
    whole, thin = prepare(numbered(6000)), prepare(numbered(6000), keep_negatives=0.1)
    assert thin.manifest["clicks"] == whole.manifest["clicks"] and numbers(thin)["test"] == numbers(whole)["test"]
    assert thin.rows["train"] + thin.manifest["thinned_rows"] == 4800
    assert thin.rows["train"] - thin.manifest["clicks"]["train"] == pytest.approx(320, abs=60)


def test_row_numbers_are_right_beyond_32_bits(data, tmp_path):
    options, total = PreprocessOptions(), 6 * 2**30 + 7
    splitter = Splitter.plan(SplitRule.parse(options, 1, False, False), options, [total], 0)
    cut = total * 8 // 10
    assert splitter.assign(cut - 2, np.zeros(4, np.uint8), np.arange(cut - 2, cut + 2), None).tolist() == [0, 0, 1, 1]
    destinations = Destinations.plan([cut, total - cut, 0], [cut], options)
    places = destinations.of(np.zeros(5000, np.uint8), [cut - 5000, 0, 0])
    assert len(set(places)) == 5000 and 2**32 < places.max() < cut and places.min() >= 0
    shuffle = Shuffle(data.schema, splitter, destinations, tmp_path, tmp_path)
    assert [
        shuffle.buckets[bucket].start + int(place) for bucket, place in zip(*shuffle.locate(places), strict=True)
    ] == places.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "80/10"}, "add up to 100"),
        ({"split": "80/15/10"}, "add up to 100"),
        ({"split": "last-file"}, "two or more inputs"),
        ({"split": "kaggle", "split_by": "random"}, "Leave out --split-by"),
        ({"split_by": "time"}, "--time COL"),
        ({"hash_size": 9, "min_count": 2}, "--min-count would do nothing"),
        ({"val": numbered(5), "split": "80/10/10"}, "must be 0"),
        ({"min_cout": 2}, "Did you mean 'min_count'"),
        ({"keep_negatives": 0}, "must be above 0"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(prepare, options, message):
    with pytest.raises(dp.PipelineError, match=message):
        prepare(numbered(50), **options)
