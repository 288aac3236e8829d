"""Whatever happens to any file of any folder, the result is as before or an error that names the file."""

import json
import random
import shutil

import numpy as np
import pytest
import safetensors.torch

import dlrm_pipeline as dp
from dlrm_pipeline.storage import split as stored_split
from tests.released.test_released import FOLDERS
from tests.support import SMALL, Interrupting, files_of, numbered, own_log

ROWS = own_log(30, seed=4)


def flip_a_bit(content, chance):
    place = chance.randrange(min(len(content), chance.choice([130, len(content)])))
    return content[:place] + bytes([content[place] ^ 1 << chance.randrange(8)]) + content[place + 1 :]


def zero_a_stretch(content, chance):
    start = chance.randrange(len(content))
    return content[:start] + bytes(len(content[start : start + 64])) + content[start + 64 :]


def drop_a_key(content, chance):
    try:
        node = document = json.loads(content)
    except ValueError:
        return content + b"\0"
    while True:
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not isinstance(node[key], dict | list) or not node[key] or chance.random() < 0.4:
            del node[key]
            return json.dumps(document).encode()
        node = node[key]


def truncate(content, chance):
    return content[: chance.choice([0, len(content) - 8, chance.randrange(len(content))])]


def remove(content, chance):
    return None


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("intact")
    frame = own_log(400)[["ad_id", "site", "price", "w", "clicked"]]
    data = dp.preprocess(frame, root / "dataset", weight="w", keep="site", quiet=True)
    dp.export(
        dp.train(data, root / "run", click_statistics=2, members=2, **SMALL | {"no_report": False}),
        root / "export",
        quiet=True,
    )
    with pytest.raises(KeyboardInterrupt):
        dp.train(data, root / "interrupted", interaction=Interrupting(4), **SMALL)
    return root


def use_dataset(path, intact):
    data = dp.open_data(path)
    run = dp.train(data, path.with_name("trained"), overwrite=True, **SMALL | {"epochs": 1})
    return [run.predict(ROWS), run.metrics["test"], dp.evaluate(intact / "run", data=data, by="site").slices]


def use_run(path, intact):
    run = dp.load(path)
    return [run.predict(ROWS), run.metrics, run.history.to_dict(), repr(dp.compare(run, intact / "run").differences)]


def use_interrupted(path, intact):
    copy = shutil.copytree(path, path.with_name("resumed") / path.name)
    try:
        run = dp.train(None, copy, resume=True, interaction=Interrupting(), quiet=True, no_report=True)
        return [run.predict(ROWS), run.metrics["test"]]
    finally:
        shutil.rmtree(copy)


def use_export(path, intact):
    return [dp.load(path).predict(ROWS)]


def errors_or_results(folder, damages, use, chance):
    """Damage each file in each way, one at a time."""
    for name, content in files_of(folder).items():
        for damage in damages:
            changed = damage(content, chance)
            (folder / name).unlink() if changed is None else (folder / name).write_bytes(changed)
            try:
                yield name, damage.__name__, use(folder)
            except dp.PipelineError as error:
                yield name, damage.__name__, error
            (folder / name).write_bytes(content)


def check_every_file(folder, damages, use):
    expected, errors = use(folder), 0
    for name, damage, outcome in errors_or_results(folder, damages, use, random.Random(folder.name)):
        if isinstance(outcome, dp.PipelineError):
            assert name in str(outcome), (name, damage, outcome)
            errors += 1
        else:
            np.testing.assert_equal(outcome, expected, err_msg=f"{name}, {damage}")
    assert errors > 3 * len(damages)


@pytest.mark.parametrize("use", [use_dataset, use_run, use_interrupted, use_export])
def test_any_damage_gives_the_same_result_or_names_the_file(folders, tmp_path, use):
    name = use.__name__.removeprefix("use_")
    damages = [flip_a_bit, flip_a_bit, zero_a_stretch, drop_a_key, truncate, remove]
    check_every_file(shutil.copytree(folders / name, tmp_path / name), damages, lambda path: use(path, folders))


@pytest.mark.parametrize("name", ["run-default", "export-int8", "dataset-vocabulary"])
def test_folders_with_no_checksums_still_show_cuts_and_missing_parts(tmp_path, name):
    def use(path):
        if name.startswith("dataset"):
            return dp.evaluate(FOLDERS / "run-default", data=path, by="site").slices
        return dp.load(path).predict(ROWS)

    check_every_file(shutil.copytree(FOLDERS / name, tmp_path / name), [truncate, remove], use)


@pytest.mark.parametrize(("name", "value"), [("sparse", -1), ("sparse", 10**6), ("labels", 65), ("weights", np.nan)])
def test_impossible_values_show_without_checksums(tmp_path, name, value):
    copy = shutil.copytree(FOLDERS / "dataset-vocabulary", tmp_path / "data")
    np.load(copy / "train" / f"{name}.npy", mmap_mode="r+")[700] = value
    with pytest.raises(dp.PipelineError, match=rf"train/{name}\.npy"):
        dp.train(copy, tmp_path / "run", **SMALL)


def test_a_short_vocabulary_nan_weights_and_a_missing_option_show_without_checksums(tmp_path):
    def shorten(path):
        np.save(path, np.load(path)[1:])

    def poison(path):
        tensors = safetensors.torch.load(path.read_bytes())
        safetensors.torch.save_file({name: value * np.nan for name, value in tensors.items()}, path)

    def forget(path):
        path.write_text(path.read_text().replace('"numeric": "standard",', ""))

    changes = {"keys-2.npy": shorten, "table-1.safetensors": poison, "dense.safetensors": poison, "run.json": forget}
    for name, change in changes.items():
        copy = shutil.copytree(FOLDERS / "run-default", tmp_path / change.__name__ / name[:5])
        for path in copy.rglob(name):
            change(path)
        with pytest.raises(dp.PipelineError, match=name):
            dp.load(copy).predict(ROWS)


def test_rows_are_checked_as_they_are_read_or_on_request(prepare, monkeypatch):
    monkeypatch.setattr(stored_split, "MAX_BLOCK_ROWS", 64)
    path = prepare(numbered(1000)).path
    np.load(path / "train" / "dense.npy", mmap_mode="r+")[799] += 1
    (path / "schema.toml").write_text("# An edit, which is no damage.")
    data = dp.open_data(path)
    assert len(data.train[:768][2]) == 768
    for read in (lambda: data.train[-1], lambda: list(dp.make_loader(data.train)), data.verify):
        with pytest.raises(dp.PipelineError, match=r"train/dense\.npy.*rows 769 to 800"):
            read()
    np.load(path / "train" / "dense.npy", mmap_mode="r+")[799] -= 1
    dp.open_data(path).verify()
