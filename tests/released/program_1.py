"""A user's program that uses every public name and flag of the first release. Do not edit it: it must keep working.

Run it in an empty folder, with the path of the `scripts` folder as its argument.
"""

import itertools
import json
import pickle
import runpy
import shlex
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from distributed import LocalCluster

import dlrm_pipeline as dp

SMALL = "--embedding-dim 4 --bottom-mlp 8 --top-mlp 8 --max-steps 6 --batch-size 64 --no-report --quiet"
TEXT = "--delimiter comma --header yes --quoting yes --decimal point --chunk-size 20000"


def command(line):
    """Run `scripts/NAME.py ...` or `dlrm-pipeline NAME ...` in this process, and return its exit status."""
    first, *sys.argv[1:] = shlex.split(line)
    try:
        if first == "dlrm-pipeline":
            runpy.run_module("dlrm_pipeline", run_name="__main__")
        else:
            runpy.run_path(str(SCRIPTS / f"{first}.py"), run_name="__main__")
    except SystemExit as end:
        return end.code
    return 0


def succeed(*lines):
    for line in lines:
        assert (status := command(line)) == 0, f"{line}: {status}"


def write_log(path, rows, seed):
    random = np.random.default_rng(seed)
    ad = random.integers(0, 30, rows)
    frame = pd.DataFrame(
        {
            "shown": (pd.Timestamp("2024-03-04") + pd.to_timedelta(np.arange(rows), "h")).astype(str),
            "ad": ad,
            "site": random.choice(["news", "shop"], rows),
            "price": random.lognormal(0, 1, rows).round(2),
            "tags": random.choice(["a|b", "b", "c|a"], rows),
            "w": random.integers(1, 3, rows),
            "note": "x",
            "outcome": np.where(random.random(rows) < 0.2 + 0.5 * (ad % 2), "click", "skip"),
        }
    )
    frame.to_csv(path, index=False)
    return frame


def preprocessing_flags():
    roles = "--label outcome --positive click --dense price --categorical ad --list tags:2 --time shown:iso --weight w"
    succeed(
        "generate criteo.txt --rows 700 --seed 1 --day 1 --overwrite --quiet",
        "preprocess criteo.txt --split kaggle --randomize day --min-count 2 --threads 1 --quiet",
        f"preprocess a.csv --out own {roles} --ignore note --keep site,ad --split 70/15/15 --split-by time {TEXT}",
        "preprocess a.csv --val b.csv --test c.csv --out hashed --schema own/schema.toml --hash-size 40 --seed 3",
        "preprocess a.csv b.csv --out hashed --schema own/schema.toml --split last-file --overwrite --hash-size 40",
        "preprocess b.csv --out later --extend own --keep-negatives 0.5 --skip-bad-rows --split-by random",
    )
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", dashboard_address=None, host="127.0.0.1"
    ) as cluster:
        succeed(f"preprocess criteo.txt --out clustered --cluster {cluster.scheduler_address} --quiet")
    assert np.load("own/train/dense.npy").shape == (420, 1) and np.load("own/val/labels.npy").dtype == np.uint8


def training_flags():
    succeed(
        f"train --out criteo --preset dlrm-kaggle --numeric log --init reference --plain {SMALL}",
        "train --data own --out first --seed 1 --epochs 2 --tensorboard --checkpoint-every 5 --threads 1 --top-mlp 8",
        "train --out first --resume",
        f"train --data own --out second --interaction cross --cross-layers 1 --cross-rank 2 --max-ids 20 {SMALL}",
        f"train --data own --out second --overwrite --qr-above 10 --qr-collisions 3 --numeric-buckets 4 {SMALL}",
        "train --data own --out third --optimizer sgd --learning-rate 0.1 --weight-decay 0.01 --table-optimizer adam "
        "--table-learning-rate 0.01 --table-l2 0.001 --schedule plateau --warmup-steps 2 --validations-per-epoch 2 "
        f"--patience 3 --precision float32 --host-tables-above 5 --shard-above 5 --cache-dir cache {SMALL}",
        "train --data later --out continued --init-from first --num-workers 1 --max-steps 3 --no-report",
    )
    metrics = json.loads(Path("first/metrics.json").read_text())
    assert 0 < metrics["test"]["auc"] < 1 and metrics["val"]["rows"] == 90 and metrics["train"]["rows_per_second"] > 0
    assert Path("first/report.html").exists()


def scoring_flags():
    succeed(
        f"predict first b.csv --out scores.csv --keep site --allow-formulas {TEXT} --quiet",
        "predict first b.csv --out scores.csv",
        "predict first b.csv c.csv --out scores.parquet --overwrite",
        "evaluate first --split val --by site --group ad --quiet",
        "evaluate first --data later",
        f"evaluate first b.csv {TEXT}",
        "compare first second --baseline --quiet",
        "export second --out model --int8 --overwrite --quiet",
        "dlrm-pipeline predict model b.csv --out exported.csv",
        "dlrm-pipeline --version",
    )
    assert list(pd.read_csv("scores.csv")) == ["probability"] and len(pd.read_parquet("scores.parquet")) == 400
    for line in (f"train --out gpu --gpu {SMALL}", "predict first b.csv --out gpu.csv --gpu", "evaluate first --gpu"):
        assert command(line) == 0 or "--gpu needs a usable GPU" in command(line)


def peer_flags():
    random, layer = np.random.default_rng(0), torch.nn.Linear
    Path("peer").mkdir()
    for column in range(26):
        np.savez(f"peer/train_fea_dict_{column}.npz", unique=np.arange(5, dtype=np.int32))
    arrays = {
        "X_int": random.integers(0, 9, (90, 13)),
        "X_cat": random.integers(0, 5, (90, 26)),
        "y": np.arange(90) % 2,
    }
    np.savez("peer/terabyte_processed.npz", **arrays)
    modules = {
        "emb_l": torch.nn.ModuleList(torch.nn.Embedding(5, 2) for _ in range(26)),
        "bot_l": torch.nn.Sequential(layer(13, 2)),
        "top_l": torch.nn.Sequential(layer(353, 1)),
    }
    torch.save({"state_dict": torch.nn.ModuleDict(modules).state_dict()}, "peer.pt")
    succeed(
        "preprocess peer/terabyte_processed.npz --out prepared --max-ind-range 5 --quiet",
        "import_checkpoint peer.pt --out imported --dictionaries peer --max-ind-range 5 --overwrite --quiet",
    )
    assert dp.import_checkpoint(checkpoint="peer.pt", out="bare").predict("peer/terabyte_processed.npz").shape == (90,)


class Pooled(torch.nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.mix = torch.nn.Linear(count, 2)

    def forward(self, vectors):
        return self.mix(vectors.transpose(1, 2)).flatten(1)


def datasets_and_loaders(frame):
    assert dp.generate(out="more.txt", rows=5, quiet=True) == Path("more.txt")
    data = dp.preprocess(inputs=frame, out="frame", label="outcome", positive="click", categorical=["ad"], quiet=True)
    assert data.path == Path("frame") and data.summary().splits["rows"].tolist() == [480, 60, 60]
    assert len(data.val) == len(data.test) == 60 and len(dp.open_data().train) == 600
    assert len(data.encoder.counts("ad")) == len(data.encoder.keys("ad")) + 2 == data.encoder.table_sizes[2]
    data = dp.open_data(path="own")
    dense, sparse, label = data.train[0]
    assert (dense.shape, sparse.shape, label.shape) == ((1,), (6,), ()) and len(data.train[2:5][2]) == 3
    loader = dp.make_loader(data.train, batch_size=100, shuffle=True, seed=0, num_workers=0, drop_last=True)
    batches = list(itertools.islice(dp.cycle(loader), 9))
    dense, sparse, label, weight = batch = batches[-1].to("cpu")
    assert isinstance(batch, dp.Batch) and len(loader) == 4 and weight.shape == batch.label.shape == (100,)
    assert dp.Batch(dense, sparse, label).weight is None and batch.sparse.dtype == torch.int64
    rows = [data.train[0], data.train[1]]
    assert dp.collate(rows).dense.shape == (2, 1) and dp.collate_offsets(rows)[1].tolist() == [[0, 1]] * 6
    assert next(iter(dp.make_loader(data.val, sampler=range(3), collate_fn=dp.collate_lengths)))[1].shape == (6, 3)
    assert len(next(iter(dp.make_loader(data.val, batch_sampler=[[0, 1]]))).label) == 2
    stream = dp.StreamingDataset(files="a.csv", encoder=data.encoder, batch_size=64, shuffle_buffer=50, seed=1)
    assert sum(len(batch.label) for batch in dp.make_loader(stream)) == 600
    return data, batch


def models(frame, data, batch):
    model = dp.DLRM(data, preset="auto", seed=1, embedding_dim=4, top_mlp=[8], interaction="dot", quiet=True)
    torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert model(dense=batch.dense, sparse=batch.sparse).shape == (100,)
    run = dp.train(data=data, out="pooled", interaction=Pooled, max_steps=4, quiet=True, no_report=True)
    assert run.metrics["train"]["steps"] == run.options["max_steps"] == run.history.step.iloc[-1] == 4
    assert run.plot().axes and run.model(batch).shape == (100,)
    scores = dp.load(path=run.path, gpu=False, interaction=Pooled).predict(frame)
    assert np.allclose(dp.predict(run=run, inputs=frame.to_dict("records")), scores, atol=1e-6)
    assert np.allclose(dp.export(run=run, out="pooled-model", quiet=True).predict("a.csv"), scores, atol=1e-5)
    assert np.allclose(run.probabilities(*data.test[:][:2]), scores[-90:], atol=1e-6)
    found = dp.evaluate(run=run, data=data, by="site", group="ad")
    assert found["auc"] == found.metrics["auc"] and set(found.slices) == {"news", "shop"} and found.group["groups"]
    compared = dp.compare(run, "first")
    assert len(compared.metrics) == 2 and "verdict" in compared.differences and "--seed" in compared.options.index


def estimator(frame):
    rows = frame.drop(columns="outcome")
    classifier = dp.DLRMClassifier(
        dense=["price"], categorical=["ad"], min_count=2, hash_size=None, preset="auto", epochs=1, batch_size=64,
        embedding_dim=4, interaction="dot", learning_rate=0.01, table_learning_rate=0.1, validation_fraction=0.2,
        seed=1, gpu=False, preprocess_options={"ignore": "note"}, train_options={"top_mlp": "8"},
    ).fit(rows, frame.outcome, sample_weight=frame.w)  # fmt: skip
    copy = pickle.loads(pickle.dumps(classifier))
    assert copy.predict_proba(rows).shape == (600, 2) and set(copy.predict(rows)) <= set(classifier.classes_)
    assert classifier.run_.metrics["val"]["rows"] == 120 and list(classifier.feature_names_in_) == list(rows)
    assert np.array_equal(classifier.predict(rows[rows.columns[::-1]]), classifier.predict(frame))


def errors():
    try:
        dp.open_data("nowhere")
    except dp.PipelineError:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dp.preprocess([{"label": 1, "site": "a"}] * 20, "one-class", quiet=True)
        assert dp.PipelineWarning in [warning.category for warning in caught] and dp.__version__
    else:
        raise AssertionError("A missing dataset must be a PipelineError.")


if __name__ == "__main__":
    SCRIPTS = Path(sys.argv[1])
    first, *_ = [
        write_log(f"{name}.csv", rows, seed) for seed, (name, rows) in enumerate({"a": 600, "b": 200, "c": 200}.items())
    ]
    preprocessing_flags()
    training_flags()
    scoring_flags()
    peer_flags()
    models(first, *datasets_and_loaders(first))
    estimator(first)
    errors()
    print("Every name and flag works.")
