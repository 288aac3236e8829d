"""`embeddings`, --pretrained and --freeze."""

import dataclasses
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.cells.numbers import key_of
from dlrm_pipeline.features.pretrained.vector_files import read_vectors
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Lookup, Placement
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.world import World
from tests.backends.rank_checks import run_on_ranks, train_each
from tests.support import SMALL, Interrupting, assert_same_weights, own_log

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
RELEASED = Path(__file__).parents[1] / "released" / "version_1"
STILL = {"max_steps": 1, "learning_rate": 1e-12, "table_learning_rate": 1e-12}
SITES = ["news", "café", "shop, large", "NA"]


def vectors_by_value(run, column, **options):
    frame = dp.embeddings(run, column, **options)
    return dict(zip(frame.value, frame.vector, strict=True))


def write_vectors(path, values, width):
    vectors = np.random.default_rng(0).normal(0, 0.3, (len(values), width)).astype(np.float32)
    pd.DataFrame({"name": values, "numbers": list(vectors)}).to_parquet(path)
    return vectors


@pytest.mark.parametrize("options", [{"qr_above": 30}, {"narrow": "user_id:2", "members": 2}, {"max_ids": 12}], ids=str)
def test_embeddings_are_the_vectors_that_the_model_uses(own_data, fit, tmp_path, options):
    run, member = fit(own_data, max_steps=3, **options), options.get("members", 1)
    frame = pd.read_parquet(dp.embeddings(run.path, "user_id", tmp_path / "users.parquet", member=member, quiet=True))
    assert len(frame) == (10 if "max_ids" in options else 50)
    assert (
        frame["count"].tolist()
        == own_log(3001).user_id[: own_data.rows["train"]].astype(str).value_counts()[frame.value].tolist()
    )
    rows = run.encode(own_log(len(frame)).assign(user_id=frame.value).to_dict("records"))
    network = run.model.networks[member - 1]
    inputs = {name: torch.from_numpy(rows[name]) for name in ("dense", "sparse")}
    used = network.vector_parts(inputs | {"sparse": inputs["sparse"].long()}, Lookup(network.embeddings.groups))[1]
    np.testing.assert_allclose(np.stack(frame.vector), used[:, 2].detach(), atol=1e-7)


def test_embeddings_explains_what_it_cannot_do(own_run, tmp_path):
    (tmp_path / "mine.parquet").write_text("mine")
    for run, arguments, message in [
        (own_run, {"column": "price"}, "no column of categories"),
        (own_run, {"column": "site", "member": 2}, "at most 1"),
        (own_run, {"column": "site", "out": tmp_path / "sites.csv"}, "must name a .parquet"),
        (own_run, {"column": "site", "out": tmp_path / "mine.parquet"}, "--overwrite"),
        (RELEASED / "export-float", {"column": "site"}, "Give the run"),
    ]:
        with pytest.raises(dp.PipelineError, match=message):
            dp.embeddings(run, **arguments)
    assert (tmp_path / "mine.parquet").read_text() == "mine"


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_what_embeddings_writes_starts_a_table_that_can_stay_frozen(own_run, prepare, fit, tmp_path, optimizer, capsys):
    given, path = vectors_by_value(own_run, "site"), dp.embeddings(own_run, "site", tmp_path / "a=b.parquet")
    assert set(given) == set(SITES)
    other = prepare(own_log(500, seed=1).replace({"site": {"NA": "blog"}}))
    options = {"pretrained": {"site": path}, "table_optimizer": optimizer, "table_l2": 0.01}
    frozen = fit(other, freeze="site", quiet=False, **options)
    assert "vectors for 3 of the 4 values of site" in capsys.readouterr().out
    started, trained = fit(other, **options, **STILL), fit(other, **options)
    for value in SITES[:3]:
        np.testing.assert_array_equal(vectors_by_value(frozen, "site")[value], given[value])
        np.testing.assert_allclose(vectors_by_value(started, "site")[value], given[value], atol=1e-9)
        assert not np.allclose(vectors_by_value(trained, "site")[value], given[value])
    assert not np.allclose(*(vectors_by_value(run, "ad_id")["1"] for run in (frozen, started)))
    next_day = fit(other, init_from=frozen, max_steps=2)
    np.testing.assert_array_equal(vectors_by_value(next_day, "site")["news"], given["news"])


@pytest.mark.parametrize(("width", "asked", "used"), [(3, 8, 8), (100, 8, 8), (40, None, 40)])
def test_vectors_of_another_width_keep_their_dot_products(own_data, fit, tmp_path, width, asked, used):
    given = write_vectors(tmp_path / "v.parquet", SITES, width)
    run = fit(own_data, pretrained=f"site={tmp_path / 'v.parquet'}", embedding_dim=asked, **STILL)
    found = np.stack([vectors_by_value(run, "site")[value] for value in SITES])
    assert found.shape == (4, used)
    np.testing.assert_allclose(found @ found.T, given @ given.T, atol=1e-4)


def test_a_run_resumes_without_its_file_of_vectors(own_data, fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_vectors("v.parquet", SITES, 8)
    options = SMALL | {"pretrained": "site=v.parquet", "freeze": "site", "max_steps": 6}
    whole = dp.train(own_data, "whole", interaction=Interrupting(), **options)
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, "parts", interaction=Interrupting(at=3), **options)
    Path("v.parquet").unlink()
    assert_same_weights(dp.train(own_data, "parts", interaction=Interrupting(), resume=True, **options), whole)


def test_split_tables_start_from_a_run_and_from_vectors_as_whole_ones_do(own_data, own_run, prepare, fit, tmp_path):
    later = own_log(600, seed=2).assign(user_id=lambda frame: frame.user_id + 25, age=np.arange(600) % 5)
    data = prepare(later, extend=own_data, forget_after=1, dense="age")
    write_vectors(tmp_path / "v.parquet", list(map(str, range(15))), 5)
    options = {"init_from": own_run.path, "pretrained": f"ad_id={tmp_path / 'v.parquet'}", "freeze": "ad_id"}
    runs = {"ranks": SMALL | options | {"split_rows_above": 10, "max_steps": 2}}
    run_on_ranks(2, False, train_each, data.path, tmp_path, runs)
    split = dp.load(tmp_path / "ranks")
    np.testing.assert_allclose(split.predict(later), fit(data, max_steps=2, **options).predict(later), atol=1e-4)


def test_a_step_with_a_frozen_table_reads_nothing_back(own_data, own_run):
    meta, recipe = torch.device("meta"), dataclasses.replace(own_run.folder.record.recipe, freeze=("site",))
    model = Network(Architecture.of(dataclasses.replace(recipe, click_statistics=0), own_data.encoder), Placement(meta))
    assert Step(model, World(meta), own_data)(to_device(to_tensors(own_data.train[:128].arrays), meta)).is_meta


def test_mistakes_with_vectors_are_explained(own_data, prepare, fit, tmp_path):
    write_vectors(path := tmp_path / "v.parquet", SITES, 4)
    for data, options, message in [
        (own_data, {"pretrained": str(path)}, "takes a column and a file"),
        (own_data, {"pretrained": f"sight={path}"}, "Did you mean"),
        (own_data, {"pretrained": [f"site={path}"] * 2}, "two files"),
        (own_data, {"pretrained": f"ad_id={path}"}, "None of the 4 keys"),
        (own_data, {"pretrained": f"site={path}", "qr_above": 3}, "Raise --qr-above to 6"),
        (own_data, {"freeze": "site"}, "random start"),
        (prepare(own_log(100), hash_size=9), {"pretrained": f"site={path}"}, "without --hash-size"),
    ]:
        with pytest.raises(dp.PipelineError, match=message):
            fit(data, **options)
    assert not list(tmp_path.glob("run-*"))


FORMS = {
    "glove": '17 0.5 -1e-2\n" 1 2\nlong-café-word 3 4\n',
    "word2vec": '3 2\r\n17 0.5 -1e-2 \r\n" 1 2 \r\nlong-cafe\u0301-word 3 4 \r\n\r\n',
    "csv": 'title,item,x,y\nA,17,0.5,-0.01\nB,"""",1,2\nC,none,,\nD,long-café-word,3,4\n',
    "no header": '17,0.5,-0.01\n"""",1,2\nlong-café-word,3,4\n',
    "pandas": ',0,1\n17,0.5,-0.01\n"""",1,2\nlong-café-word,3,4\n',
    "semicolons": 'id;x;y\n17;0,5;-0,01\n"""";1;2\nlong-café-word;3;4\n',
    "one cell": 'rank,word,embedding\n1,17,"[0.5, -0.01]"\n2,"""",[1. 2.]\n3,long-café-word,"[3, 4]"\n',
    "json": '{"id": 17, "v": [0.5, -0.01]}\n{"id": "\\"", "v": [1, 2]}\n{"id": "long-café-word", "v": [3, 4]}\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_the_usual_forms_of_a_file_of_vectors(tmp_path, form):
    (tmp_path / "v.gz").write_bytes(gzip.compress(FORMS[form].encode()))
    keys, vectors = map(np.concatenate, zip(*read_vectors(str(tmp_path / "v.gz"), "item", True), strict=True))
    assert keys.tolist() == [key_of(value) for value in ("17", '"', "long-café-word")]
    np.testing.assert_array_equal(vectors, np.float32([[0.5, -0.01], [1, 2], [3, 4]]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nb 1\n", "line 2: this is not a key with 2 finite"),
        (b"a 1 2\nb 1 nan\n", "line 2: this is not a key with 2 finite"),
        (b"item,x,y\na,1,2\nb,1,2\nc,1,oops\n", "line 4: this is not a key with 2 finite"),
        (b"item,x,y\na,1,2\nb,1,\n", "line 3: this is not a key with 2 finite"),
        (b"item,title\na,b\n", "has no vectors"),
        (b"item,v,w\na,[1 2],[3 4]\n", "Keep one of these"),
        (b"1 2\na \0\0\x80?\0\0\0@\n", "binary format"),
    ],
)
def test_a_bad_file_of_vectors_is_refused(tmp_path, content, message):
    (tmp_path / "v.txt").write_bytes(content)
    with pytest.raises(dp.PipelineError, match=message):
        list(read_vectors(str(tmp_path / "v.txt"), "item", True))


def test_a_folder_of_the_first_release_gains_text_and_counts_when_it_is_extended(prepare, fit, tmp_path):
    old = RELEASED / "run-default"
    with pytest.warns(dp.PipelineWarning, match="1 values of site are given by their key alone"):
        path = dp.embeddings(old, "site", tmp_path / "sites.parquet", quiet=True)
    assert set(pd.read_parquet(path).value.fillna("?")) == {"news", "café", "NA", "?"}
    data = old
    for seed in range(2):
        log = own_log(200, seed)
        log.loc[:2, "site"] = "a steady visitor"
        data = prepare(log, extend=data, forget_after=2)
    before, after = (
        dp.embeddings(old, "site"),
        vectors_by_value(fit(data, pretrained=f"site={path}", embedding_dim=None, **STILL), "site"),
    )
    assert set(after) == {*SITES, "a steady visitor"}
    unnamed = before.vector[before.value.isna()].item()
    np.testing.assert_allclose(after["shop, large"][: len(unnamed)], unnamed, atol=1e-9)
