"""Files in the layouts that facebookresearch/dlrm and TorchRec write."""

import os

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from tests.support import AS_READ, CRITEO, assert_same_arrays, criteo_frame

RANGE = 1000


@pytest.fixture(scope="module")
def peer(log, tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("peer"), criteo_frame(log)[:700]
    frame.to_csv(folder / "raw.txt", sep="\t", header=False, index=False)
    numbers = frame[CRITEO[1:14]].replace("", "0").astype(int).to_numpy()
    values = frame[CRITEO[14:]].map(lambda text: int(text or "0", 16)).to_numpy()
    ids, sizes = np.empty(values.shape), []
    for column in range(26):
        unique, ids[:, column] = np.unique(values[:, column] % RANGE, return_inverse=True)
        np.savez_compressed(folder / f"train_fea_dict_{column}.npz", unique=unique.astype(np.int32))
        sizes.append(len(unique))
    arrays = {"X_int": numbers.clip(0), "X_cat": np.asfortranarray(ids), "y": frame.label.astype(int).to_numpy()}
    np.savez_compressed(folder / "kaggleAdDisplayChallenge_processed.npz", **arrays, counts=sizes)
    for day, rows in enumerate((slice(0, 300), slice(300, 700))):
        np.savez_compressed(
            folder / f"day_{day}_reordered.npz",
            **{name: array[rows].astype(float, order="C") for name, array in arrays.items()},
        )
        np.save(folder / f"day_{day}_dense.npy", np.log(numbers[rows] + 3).astype(np.float32))
        np.save(folder / f"day_{day}_sparse.npy", values[rows].astype(np.uint32).view(np.int32))
        np.save(folder / f"day_{day}_labels.npy", arrays["y"][rows, None].astype(np.int32))
    return folder, arrays, sizes


def test_the_references_arrays_train_and_with_their_range_score_raw_rows(peer, prepare, fit):
    folder, arrays, _ = peer
    data = prepare(folder / "kaggleAdDisplayChallenge_processed.npz", max_ind_range=RANGE, **AS_READ)
    assert_same_arrays(prepare(str(folder / "day_*_reordered.npz"), max_ind_range=RANGE, **AS_READ), data)
    np.testing.assert_array_equal(data.train.dense, arrays["X_int"])
    run = fit(data)
    np.testing.assert_allclose(
        run.predict(folder / "raw.txt"), run.probabilities(data.train.dense, data.train.sparse), atol=1e-6
    )
    with pytest.raises(dp.PipelineError, match="outside --max-ind-range 10"):
        prepare(folder / "day_0_reordered.npz", max_ind_range=10)


@pytest.mark.parametrize("pattern", ["day_*.npy", "day_*_reordered.npz"])
def test_a_run_that_cannot_score_raw_rows_says_so(peer, prepare, fit, pattern):
    inputs = str(peer[0] / pattern)
    with pytest.warns(dp.PipelineWarning, match="cannot score raw rows"):
        data = prepare(inputs, **AS_READ)
    run = fit(data, preset="dlrm-kaggle")
    np.testing.assert_array_equal(data.train.labels, peer[1]["y"])
    np.testing.assert_allclose(
        run.model.numeric(dp.collate(data.train[:]).dense),
        np.log(peer[1]["X_int"] + 1) if "npz" in pattern else data.train.dense,
        atol=1e-6,
    )
    np.testing.assert_allclose(run.predict(inputs), run.probabilities(data.train.dense, data.train.sparse), atol=1e-6)
    with pytest.raises(dp.PipelineError, match="cannot score raw rows"):
        run.predict(peer[0] / "raw.txt")


def test_an_imported_checkpoint_gives_the_references_probabilities(peer, prepare, fit, tmp_path):
    folder, arrays, sizes = peer
    torch.manual_seed(0)
    layers, relu = torch.nn.Linear, torch.nn.ReLU
    model = torch.nn.ModuleDict(
        {
            "emb_l": torch.nn.ModuleList(torch.nn.Embedding(size, 4) for size in sizes),
            "bot_l": torch.nn.Sequential(layers(13, 9), relu(), layers(9, 4), relu()),
            "top_l": torch.nn.Sequential(layers(355, 7), relu(), layers(7, 1), torch.nn.Sigmoid()),
        }
    )
    with torch.no_grad():
        ids = torch.from_numpy(arrays["X_cat"]).long()
        vectors = [
            model.bot_l(torch.tensor(arrays["X_int"] + 1.0).log().float()),
            *(table(ids[:, n]) for n, table in enumerate(model.emb_l)),
        ]
        products = [(vectors[i] * vectors[j]).sum(1, keepdim=True) for i in range(27) for j in range(i)]
        expected = model.top_l(torch.cat([vectors[0], *products], 1)).ravel()
    torch.save({"state_dict": model.state_dict(), "test_acc": np.float64(0.7), "iter": 9}, tmp_path / "model.pt")
    raw = dp.import_checkpoint(tmp_path / "model.pt", tmp_path / "raw", dictionaries=folder, max_ind_range=RANGE)
    bare, processed = (
        dp.import_checkpoint(tmp_path / "model.pt", tmp_path / "bare"),
        folder / "kaggleAdDisplayChallenge_processed.npz",
    )
    for found in (raw.predict(folder / "raw.txt"), raw.predict(processed), bare.predict(processed)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    extended = prepare(folder / "raw.txt", extend=raw.path)
    tuned = dp.train(
        extended,
        tmp_path / "tuned",
        init_from=raw.path,
        learning_rate=1e-12,
        table_learning_rate=1e-12,
        quiet=True,
        no_report=True,
    )
    np.testing.assert_allclose(tuned.predict(folder / "raw.txt"), expected, atol=1e-5)


def test_pickled_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "extra": Trap()}, tmp_path / "model.pt")
    with pytest.raises(dp.PipelineError, match="pickled code"):
        dp.import_checkpoint(tmp_path / "model.pt", tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
