import pickle
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.cells.numbers import key_of
from dlrm_pipeline.cli.main import main
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.encoding.value_text import value_texts
from dlrm_pipeline.features.histories.column import histories_of
from dlrm_pipeline.options.preprocessing import ReadOptions
from tests.support import AS_READ, assert_same_arrays, files_of

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
FLAGS = {"text": "title:3", "weight": "worth", "ignore": "email", "min_count": 1}


def shop(rows=400):
    """Items 30 and 31 are in no table, and items.csv has a column of nearly every role."""
    random, count = np.random.default_rng(0), 30
    items = pd.DataFrame(
        {
            "item_id": range(count),
            "brand": [f"the brand {number % 4}" for number in range(count)],
            "price": np.where(np.arange(count) % 9, random.lognormal(0, 1, count).round(2), np.nan),
            "tags": ["|".join(random.choice(list("abcdef"), 1 + number % 3, replace=False)) for number in range(count)],
            "title": [f"Red hat, size {number}" for number in range(count)],
            "added": [f"2024-03-{1 + number % 28:02} {number % 24:02}:30" for number in range(count)],
            "look": [str(random.normal(size=3).round(3).tolist()) for _ in range(count)],
            "fee": [f"${number}.50" for number in range(count)],
        }
    )
    users = pd.DataFrame(
        {"user": list("uvwxy"), "worth": range(1, 6), "email": [f"{one}@x.example" for one in "uvwxy"]}
    )
    brands = pd.DataFrame({"brand": [f"the brand {number}" for number in range(3)], "country": ["de", "fr", "de"]})
    events = pd.DataFrame(
        {
            "label": random.integers(0, 2, rows),
            "user": random.choice(users.user, rows),
            "item_id": random.integers(0, count + 2, rows),
        }
    )
    return events, {"user": users, "item_id": items, "brand": brands}


def merged(events, tables):
    for key, table in tables.items():
        events = events.merge(table, "left", key)
    return events


def encoded(encoder, rows, **options):
    reader = RowEncoder(encoder, labelled=False)
    (block,) = reader.encode(reader.open(rows, ReadOptions.parse(options)))
    return block.arrays


def assert_same(found, expected):
    for name in ("dense", "sparse"):
        np.testing.assert_array_equal(found[name], expected[name])


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    events, tables = shop()
    return dp.preprocess(events, tmp_path_factory.mktemp("joined") / "data", join=tables, quiet=True, **FLAGS)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The encoder of the joined file, which has the same ids and no tables."""
    return dp.preprocess(merged(*shop()), tmp_path_factory.mktemp("plain") / "data", quiet=True, **FLAGS).encoder


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "jsonl"])
def test_the_result_is_that_of_the_joined_file(prepare, tmp_path, suffix):
    def saved(frame, name):
        path = tmp_path / f"{name}:1,a.{suffix}"
        if suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            (frame.to_parquet if suffix == "parquet" else frame.to_csv)(path, index=False)
        return path

    events, tables = shop()
    # The table of brands is named first, though its key comes from that of the items.
    join = [f"{saved(tables[key], key)}:{key}" for key in ("brand", "user", "item_id")]
    found = prepare(saved(events, "events"), join=join, chunk_size=900, keep="title", **FLAGS)
    expected = prepare(saved(merged(events, tables), "all"), keep="title", **FLAGS)
    assert found.schema == expected.schema and len({column.role for column in found.schema.columns}) == 9
    assert_same_arrays(found, expected)
    assert (found.path / "val/kept.parquet").read_bytes() == (expected.path / "val/kept.parquet").read_bytes()


def test_outcomes_may_come_from_a_table(prepare):
    events = pd.DataFrame({"shown": list("abc"), "site": list("xyx")})
    later = pd.DataFrame({"shown": ["c", "a"], "click": [1, 1], "spent": [2.5, 4]})
    data = prepare(events, join=(later, "shown"), label="click", positive="1", target="spent", **AS_READ)
    assert data.arrays["train"]["labels"].tolist() == [1, 0, 1]
    np.testing.assert_array_equal(data.arrays["train"]["outcomes"][:, 0], [4, np.nan, 2.5])


def test_unmatched_keys_are_counted(prepare):
    events, tables = shop()
    with pytest.warns(dp.PipelineWarning, match=f"^{(events.item_id >= 30).sum()} rows have a value of item_id that"):
        prepare(events, join={"item_id": tables["item_id"].set_index("item_id")})
    with pytest.warns(dp.PipelineWarning, match="None of the first 400 values of item_id.*the table such as '000'"):
        prepare(events, join={"item_id": tables["item_id"].assign(item_id=[f"{one:03}" for one in range(30)])})


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ("id,price\n7.0,1.5\n 8 ,2.5\n,9\n,9\n\n", "item=id"),
        ("price;ITEM\n1,5;7,0\n2,5;8\n", "Item"),
        ("7::1.5\n8::2.5\n", "item,price"),
        ("1.5\t7\n2.5\t8\n", "item=price,item"),
        ("item,cost\n7,1.5\n8,2.5\n", "item,price"),
        (",item,price\n0,7,1.5\n1,8,2.5\n", "item"),
    ],
)
@pytest.mark.parametrize("items", [[8, 7], [8.0, 7.0], ["8", "7"]])
def test_a_table_has_its_own_layout(prepare, tmp_path, table, key, items):
    (tmp_path / "items").write_text(table)
    events = pd.DataFrame({"label": [0, 1], "item": items})
    data = prepare(events, join=f"{tmp_path}/items:{key}", categorical="item", **AS_READ)
    assert [column.name for column in data.schema.columns] == ["label", "item", "price"]
    assert data.arrays["train"]["dense"].tolist() == encoded(data.encoder, events)["dense"].tolist() == [[2.5], [1.5]]


def test_a_name_that_two_tables_have_gets_its_key_in_front(prepare):
    places = pd.DataFrame({"code": ["a", "b"], "height": [0.5, 1.5]})
    flights = pd.DataFrame({"label": [0, 1], "start": ["a", "b"], "end": ["b", "b"]})
    data = prepare(flights, join=[(places, "start=code"), (places, "end=code")], **AS_READ)
    assert data.schema.dense == ("height", "end.height")
    assert data.arrays["train"]["dense"].tolist() == [[0.5, 1.5], [1.5, 1.5]]
    higher = (places.assign(height=9), "end=code")
    assert encoded(data.encoder, flights, join=higher)["dense"].tolist() == [[0.5, 9], [1.5, 9]]


def test_ids_alone_are_enough_and_a_given_value_wins(joined, plain, tmp_path):
    events, tables = shop()
    whole = merged(events, tables)
    assert_same(encoded(joined.encoder, events), expected := encoded(plain, whole))
    np.testing.assert_array_equal(expected["sparse"][360:], joined.arrays["test"]["sparse"])
    for name, frame in (("ids", events.drop(columns="label")), ("whole", whole)):
        frame.to_csv(tmp_path / name, header=False, index=False)
        assert_same(encoded(joined.encoder, tmp_path / name), expected)

    given = {"price": 77.0, "tags": "f|e", "brand": "the brand 1"}
    rows = [{"user": "u", "item_id": 4} | values for values in (given, dict.fromkeys(given))]
    stored = whole[whole.item_id == 4].iloc[0].to_dict() | {"user": "u"}
    assert_same(encoded(joined.encoder, rows), encoded(plain, [stored | given | {"country": "fr"}, stored]))


def test_ignored_columns_do_not_travel(joined):
    assert pyarrow.parquet.read_schema(joined.path / "encoder/join-0.parquet").names == ["user", "worth"]


def test_parsed_tables_hold_what_joined_rows_get(joined):
    events, _ = shop()
    expected, schema = encoded(joined.encoder, events), joined.schema
    joins = joined.encoder.enrichers["join"]
    items = joins.parsed(joins.tables[1], schema)
    rows = items.table.rows(np.array([key_of(str(item)) for item in events.item_id], np.uint64))
    keys = np.zeros((schema.slot_count, len(rows)), np.uint64)
    keys[items.slots] = items.keys[:, rows]
    np.testing.assert_array_equal(joined.encoder.ids(keys)[:, items.slots], expected["sparse"][:, items.slots])
    np.testing.assert_array_equal(items.dense[rows], expected["dense"][:, items.dense_columns])
    assert len(items.slots) == schema.slot_count - 3 and len(items.dense_columns) == len(schema.dense)


def test_tomorrows_table_replaces_todays(joined, plain, prepare):
    events, tables = shop()
    tomorrow = {"item_id": tables["item_id"].assign(item_id=lambda items: items.item_id + 2)}
    expected = encoded(plain, merged(events, tables | tomorrow))
    assert_same(encoded(joined.encoder, events, join=tomorrow), expected)
    assert_same(
        encoded(pickle.loads(pickle.dumps(joined.encoder.with_options(ReadOptions.parse({"join": tomorrow})))), events),
        expected,
    )
    extended = prepare(events, extend=joined, join=tomorrow)
    np.testing.assert_array_equal(encoded(extended.encoder, events)["dense"], expected["dense"])
    assert_same_arrays(prepare(events, extend=joined), joined)


def test_a_column_that_a_new_table_gains_does_not_replace_another_tables(joined):
    events, tables = shop()
    users = tables["user"].assign(brand="the brand 0", Price=1.0)
    assert_same(encoded(joined.encoder, events, join={"user": users}), encoded(joined.encoder, events))


def test_a_run_and_its_export_need_no_other_file(prepare, fit, tmp_path):
    events, tables = shop()
    tables["item_id"].to_csv(items := tmp_path / "items.csv", index=False)
    data = prepare(events, join=f"{items}:item_id")
    run = fit(data, epochs=1)
    expected = run.probabilities(*data.test[:][:2])
    shutil.rmtree(data.path)
    events[360:].assign(item_id=lambda rows: rows.item_id + 100).to_csv(new := tmp_path / "new.csv", index=False)
    tables["item_id"].assign(item_id=range(100, 130)).to_csv(items, index=False)
    np.testing.assert_allclose(dp.load(run.path).predict(events[360:]), expected, atol=1e-5)
    np.testing.assert_allclose(
        dp.load(dp.export(run, tmp_path / "export", quiet=True)).predict(events[360:]), expected, atol=1e-5
    )
    main(["predict", str(run.path), str(new), "--out", str(tmp_path / "scores.csv"), "--join", f"{items}:item_id"])
    by_attributes = run.predict(merged(events[360:], {"item_id": tables["item_id"]}).assign(item_id="new"))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv").probability, by_attributes, atol=1e-5)


def test_a_changed_table_makes_the_dataset_stale(tmp_path):
    events, _ = shop()
    (path := tmp_path / "users.csv").write_text("user,age\nu,1.5\n")
    for _ in range(2):
        dp.preprocess(events, tmp_path / "data", join=f"{path}:user", quiet=True)
    path.write_text("user,age\nu,22.5\n")
    with pytest.raises(dp.PipelineError, match="inputs or options differ"):
        dp.preprocess(events, tmp_path / "data", join=f"{path}:user", quiet=True)


def test_the_items_of_a_history_bring_their_attributes(prepare):
    _, tables = shop()
    del tables["user"]
    events = pd.DataFrame({"label": [0, 1] * 16, "item_id": range(32), "seen": ["5|31|2", "1"] * 16})
    data = prepare(events, join=tables, history="seen=item_id:3", ignore="title", **AS_READ)
    (history,), sparse = histories_of(data.schema), data.arrays["train"]["sparse"]
    assert [candidate.name for _, candidate in history.attributes] == ["brand", "tags", "country"]
    for feature, candidate in history.attributes:
        expected = sparse[[5, 31, 2, 1, 31, 31], candidate.slots].reshape(2, -1)
        assert expected.any() and sparse[:2, feature.slots].tolist() == expected.tolist()
    np.testing.assert_array_equal(encoded(data.encoder, events)["sparse"], sparse)


def test_a_cluster_gives_the_same_bytes(prepare, joined, tmp_path):
    from distributed import LocalCluster

    events, tables = shop()
    tables["item_id"].to_csv(items := tmp_path / "items.csv", index=False, sep=";", decimal=",")
    options = {"extend": joined, "join": f"{items}:item_id", "chunk_size": 5000}
    with LocalCluster(
        n_workers=1, processes=False, dashboard_address=None, protocol="tcp", host="127.0.0.1"
    ) as cluster:
        found = prepare(events, cluster=cluster.scheduler_address, **options)
    assert files_of(found.path) == files_of(prepare(events, **options).path)
    assert_same_arrays(found, joined)


def test_a_rare_long_list_sets_the_length_as_in_the_joined_file(prepare):
    events = pd.DataFrame({"label": np.arange(60_000) % 2, "item_id": 1})
    events.loc[33_333, "item_id"] = 2
    tables = {"item_id": pd.DataFrame({"item_id": [1, 2, 3], "tags": ["a|b", "a|b|c", "a|b|c|d"]})}
    for data in (prepare(events, join=tables), prepare(merged(events, tables))):
        assert data.schema.column("tags").max_length == 3


def test_the_text_of_long_joined_values_is_kept(prepare):
    items = pd.DataFrame({"item": list("abc"), "brand": ["a long name", "short", "only in a history"]})
    items["tags"] = ["x|the first tag", "x", "the second tag|x"]
    events = pd.DataFrame({"label": [0, 1], "item": ["a", "b"], "brand": ["", "the row's own"], "seen": ["c", "c"]})
    encoder = prepare(events, join={"item": items}, history="seen=item:2", **AS_READ).encoder

    def texts(name):
        return set(*value_texts(encoder, name, [np.arange(2, 2 + len(encoder.keys(name)))]))

    assert texts("brand") == {"a long name", "the row's own", "only in a history"}
    assert texts("tags") == {"x", "the first tag", "the second tag"}


def test_a_bad_value_is_traced_to_its_table(prepare):
    events, tables = shop()
    items = tables["item_id"][["item_id", "price"]].astype(str).replace("nan", "")
    items.loc[3, "price"] = "cheap"
    with pytest.raises(dp.PipelineError, match=r"column price \(from the DataFrame.*, where item_id is '3'\): 'cheap'"):
        prepare(events, join={"item_id": items}, dense="price")
    data = prepare(events, join={"item_id": items}, dense="price", skip_bad_rows=True)
    assert data.record.skipped_rows == (events.item_id == 3).sum()
    joins = data.encoder.enrichers["join"]
    assert np.flatnonzero(joins.parsed(joins.tables[0], data.schema).unfit).tolist() == [3]


@pytest.mark.parametrize(
    ("table", "key", "message"),
    [
        ("item_id,a\n1,x\n2,y\n1.0,z\n", ":item_id", "more than one row whose item_id is '1.0'"),
        ("item_id,a\n1,x\n2\n3,z\n", ":item_id", "line 3: 1 fields where 2"),
        ("itemid,a\n1,x\n", ":item_id", "no column item_id to join on. Did you mean 'itemid'"),
        ("sku,a\n1,x\n", ":sku", "DataFrame has no column sku to join"),
        ("1,x\n2,y\n", ":item_id", "has no header.*items:item_id,NAME2"),
        ("1,x\n2,y\n", ":item_id,a,b", "3 names.*2 fields"),
        ("user,item_id,a\nu,1,x\n", ":user,item_id", "takes one key"),
        ("item_id\n1\n", ":item_id", "no column beside its key"),
        ("item_id,a\n", ":item_id", "has no row"),
        ("item_id,a\n1,x\n", "", "as in items.csv:item_id"),
    ],
)
def test_a_table_that_cannot_be_joined_is_refused(prepare, tmp_path, table, key, message):
    (tmp_path / "items").write_text(table)
    with pytest.raises(dp.PipelineError, match=message):
        prepare(shop()[0], join=f"{tmp_path}/items{key}")


def test_a_table_that_cannot_replace_the_saved_one_is_refused(joined):
    _, tables = shop()
    for join, message in (
        ({"item_id": tables["item_id"].drop(columns="tags")}, "no column tags, which the table that it replaces has"),
        ({"user": tables["user"].rename(columns={"worth": "b", "email": "c"})}, "none of the columns that the model"),
        (tables["user"], "each table with its key"),
    ):
        with pytest.raises(dp.PipelineError, match=message):
            joined.encoder.with_options(ReadOptions.parse({"join": join}))
