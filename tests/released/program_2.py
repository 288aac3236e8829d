"""A user's program that uses the names and flags that the second release added. Do not edit it: it must keep working.

Run it in an empty folder, with the path of the `scripts` folder as its argument.
"""

import contextlib
import http.client
import io
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dlrm_pipeline as dp

BRIEF = "--max-steps 3 --batch-size 64 --no-report --quiet"
SMALL = f"--embedding-dim 4 --bottom-mlp 8 {BRIEF}"
TABLES = "--join shop/users.csv:user_id --join shop/items.csv:item_id"
OUTPUTS = ["probability", "purchase", "watch_time"]
CONTEXT = {"user_id": "u0007", "device": "phone", "time": "2025-01-07T09:30:00"}
CANDIDATES = [{"item_id": "item-00012"}, {"item_id": "item-00399"}]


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


def printed_json(line, status):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert (found := command(f"{line} --json")) == status, f"{line}: {found}"
    return json.loads(printed.getvalue())


def write_log(path, rows, seed):
    random = np.random.default_rng(seed)
    ad = random.integers(0, 12, rows)
    frame = pd.DataFrame(
        {
            "ad": [f"ad{number}" for number in ad],
            "site": random.choice(["news", "shop", "?"], rows),
            "price": random.choice([0, 0.5, 1.5, 4], rows),
            "label": (random.random(rows) < 0.2 + 0.6 * (ad % 2)).astype(int),
        }
    )
    frame.to_csv(path, index=False)
    return frame


def preprocessing_flags(frame):
    outcomes = "--label click,purchase --given purchase=click --target watch_time"
    frame.assign(
        title="A red hat",
        tags="a,b,c",
        viewed="ad1|ad2",
        picture=[f"[{n % 3}, {n % 5}]" for n in frame.index],
        stars=frame.index % 5 + 1,
    ).to_csv("wide.csv", index=False)
    frame.assign(shown=5, label=frame.label * 2).to_csv("counts.csv", index=False)
    frame.to_csv("bare.csv", index=False, header=False)
    Path("ads.dat").write_text("".join(f"ad{number}::brand{number % 3}\n" for number in range(12)))
    Path("sites.csv").write_text("id,kind\nnews,text\nshop,goods\n")
    succeed(
        "generate shop --shop --rows 600 --quiet",
        f"preprocess shop/events.csv --out shop-data {outcomes} {TABLES} --history clicked=item_id:3 --per user_id "
        "--split-by time --keep user_id,device --work-memory 0 --quiet",
        "preprocess wide.csv --out wide --label label,stars --positive 'stars>=4' --text title:3 --list tags:2:comma "
        "--history viewed=ad:2 --vector picture --missing 'site=?' --quiet",
        "preprocess counts.csv --out counts --label label --impressions shown --split 100/0/0 --quiet",
        "preprocess bare.csv --out bare --columns ad,site,price,rating --target rating --join ads.dat:ad,brand "
        "--join sites.csv:site=id --quiet",
        "preprocess a.csv --out ads --split 60/20/20 --split-by random --min-count 1 --quiet",
    )
    frame.assign(campaign=frame.index % 4).to_csv("next.csv", index=False)
    succeed("preprocess next.csv --out later --extend ads --forget-after 7 --categorical campaign --quiet")
    assert np.load("shop-data/train/outcomes.npy").shape[1] == 2 and np.load("wide/train/dense.npy").shape[1] == 3
    assert np.load("counts/train/weights.npy").sum() == 5 * len(frame)
    assert np.load("bare/train/labels.npy").dtype == np.float32 and Path("bare/encoder/join-1.parquet").exists()


def training_flags():
    succeed(
        f"train --data ads --out searched --trials 2 --members 2 --click-statistics 3 --top-mlp 8 {SMALL}",
        "embeddings searched --column ad --member 2 --out ads.parquet --overwrite",
        f"train --data ads --out given --pretrained ad=ads.parquet --freeze ad --narrow site:2 --min-count 1 {SMALL}",
        f"train --data later --out continued --init-from searched --members 1 {BRIEF}",
        f"train --data shop-data --out shop-run --task-weights 1,2,0.5 --top-mlp 8 --trials 1 {SMALL}",
        f"train --data wide --out mmoe --model mmoe --experts 2 --top-mlp 8 {SMALL}",
        f"train --data wide --out ple --model ple --experts 2 --top-mlp 8 {SMALL}",
        "train --data ads --out deepfm --model deepfm --dropout 0.1 --batch-norm --mixed-widths --numeric-buckets 4 "
        f"--numeric-values 2 --split-rows-above 1000 {SMALL}",
        *(
            f"train --data ads --out {model} --model {model} {SMALL}"
            for model in ("dcnv3", "finalmlp", "autoint", "masknet")
        ),
    )
    assert {"value", "id", "count", "key", "vector"} <= set(pd.read_parquet("ads.parquet"))
    assert "search" in json.loads(Path("searched/metrics.json").read_text())["train"]
    run = dp.load("searched")
    assert len(run.model.members) == 2 and set(run.importance().index) == {"ad", "site", "price"}
    assert len(dp.embeddings(run, "ad").vector.iloc[0]) == 4
    assert dp.open_data("ads").encoder.difference_from(run.encoder) is None


def scoring_flags(frame):
    succeed(
        f"predict shop-run shop/events.csv --out scores.csv --keep purchase {TABLES} --quiet",
        "evaluate shop-run --by-each device,price --bins 2 --group user_id --k 2,5 --quiet",
        "explain shop-run few.csv --out shares.csv --keep user_id --outcome watch_time --samples 2 --quiet",
        "dlrm-pipeline explain searched b.csv --out shares.parquet --background a.csv --samples 2 --quiet",
    )
    assert set(pd.read_csv("scores.csv")) == {*OUTPUTS, "actual_purchase"}
    assert {"amount", "base", "user_id", "user_id_value"} <= set(pd.read_csv("shares.csv"))
    shares = dp.explain("searched", frame[:3], quiet=True)
    assert np.allclose(shares[["base", "ad", "site", "price"]].sum(axis=1), shares["logit"], atol=1e-4)


def daily_flags(frame):
    frame.assign(ad="").to_csv("broken.csv", index=False)
    pd.DataFrame({"score": 0.01 + 0.98 * frame.label}).to_csv("oracle.csv", index=False)
    found = printed_json("check searched broken.csv --ignore label", status=3)
    assert not found["healthy"] and "ad" in found["broken"] and found["rows"] == len(frame)
    assert {"suspects", "drifts", "columns", "outcomes"} <= set(found)
    assert {"column", "kind", "message"} <= set(found["problems"][0])
    found = printed_json("compare searched --on a.csv --scores oracle=oracle.csv --fail-if-worse", status=3)
    assert found["worse"] and {"verdicts", "metrics", "differences", "options"} <= set(found)
    succeed(
        "compare model model --on b.csv --fail-if-worse --tolerance 0.01 --quiet",
        "calibrate searched b.csv --out calibrated --quiet",
    )
    checked = dp.check("searched", frame.drop(columns="label"), quiet=True)
    assert checked.healthy and not checked.broken and checked.exit_status == 0 and checked.to_json()["healthy"]
    compared = dp.compare("searched", on=frame, scores={"constant": np.full(len(frame), 0.5)}, quiet=True)
    assert compared.exit_status == 0 and "verdicts" in compared.to_json()
    calibrated = dp.calibrate("calibrated", frame, out="again", quiet=True)
    assert calibrated.exit_status == 0 and calibrated.to_json() and calibrated.predict(frame).shape == (len(frame),)


def requests_and_results():
    shop = dp.generate("tomorrow", shop=True, rows=300, day=1, quiet=True)
    users, items, events = (pd.read_csv(shop / f"{name}.csv") for name in ("users", "items", "events"))
    model = dp.load("shop-run", threads=1, join={"item_id": items})
    model.warm()
    assert {"user_id", "item_id"} <= set(model.required_columns) and "price" not in model.required_columns
    scores = model.predict_outcomes(CANDIDATES, context=CONTEXT)
    assert list(scores) == OUTPUTS and all(own.shape == (2,) for own in scores.values())
    columns = {"item_id": [row["item_id"] for row in CANDIDATES]}
    assert np.allclose(model.predict(columns, context=CONTEXT), scores["probability"], atol=1e-5)
    assert dp.predict(model, CANDIDATES, context=CONTEXT).shape == (2,)
    run = dp.load("shop-run")
    outcomes = run.metrics["test"]["outcomes"]
    assert "given" in outcomes["purchase"] and {"rmse", "mae", "r2", "bias"} <= set(outcomes["watch_time"])
    assert "val_loss" in run.history and "item_id" in run.importance("watch_time").index
    found = dp.evaluate(run, by="device", group="user_id", k=[2], quiet=True)
    assert {"ndcg@2", "recall@2", "mrr"} <= set(found.group) and isinstance(found.frame(), pd.DataFrame)
    for name, join in (("keyed", {"user_id": users}), ("paired", [(items, "item_id=item_id")])):
        data = dp.preprocess(events, name, label="click", ignore="purchase,watch_time", join=join, quiet=True)
        data.verify()
        assert data.findings is not None


def own_loop_and_estimator(frame):
    data = dp.open_data("shop-data")
    model = dp.DLRM(data, embedding_dim=4, top_mlp="8", quiet=True)
    batch = next(iter(dp.make_loader(data.train, batch_size=32, collate_fn=dp.collate_outcomes)))
    assert batch.label.shape == model(batch).shape == model.predictions(model(batch)).shape == (32, 3)
    assert data.train[0].arrays["outcomes"].shape == (2,)
    stream = dp.StreamingDataset("few.csv", data.encoder, rank=0, ranks=1, collate_fn=dp.collate_outcomes)
    assert torch.cat([batch.label for batch in dp.make_loader(stream)]).shape == (5, 3)
    model = dp.DLRM(dp.open_data("ads"), embedding_dim=4, quiet=True).eval()
    assert "auc" in dp.evaluate(model, quiet=True).metrics
    assert np.allclose(dp.export(model, "model", quiet=True).predict("a.csv"), dp.predict(model, frame), atol=1e-5)
    vectors = json.loads(Path("model/test_vectors.json").read_text())
    assert {"cells", "hashed_ids", "ids", "rows"} <= set(vectors)
    rows = frame.drop(columns="label")
    classifier = dp.DLRMClassifier(trials=1, embedding_dim=4, epochs=1).fit(rows, frame.label)
    assert classifier.predict_proba(rows).shape == (len(frame), 2)


def ask(port, path, body=None, token="secret"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        headers = {"Authorization": f"Bearer {token}"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.headers


def while_serving(serve, client):
    """The server runs in this thread. Another waits for it, calls `client`, and stops it with SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, result = probe.getsockname()[1], Future()

    def call():
        try:
            while True:
                with contextlib.suppress(ConnectionRefusedError):
                    assert json.loads(ask(port, "/")[1]) == {"status": "alive"}
                    break
                time.sleep(0.05)
            result.set_result(client(port))
        except Exception as error:
            result.set_exception(error)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=call, daemon=True).start()
    serve(port)
    result.result(timeout=0)


def shop_client(port):
    route = "/v1/models/shop:predict"
    status, text, headers = ask(port, route, {"instances": CANDIDATES, "context": CONTEXT})
    assert status == 200 and headers["X-Model-Version"]
    assert [set(row) for row in json.loads(text)["predictions"]] == [set(OUTPUTS)] * 2
    described = json.loads(ask(port, "/v1/models/shop")[1])
    assert described["ready"] and {"version", "columns", "outputs", "limits"} <= set(described)
    assert "shop" in ask(port, "/v1/models")[1] and ask(port, "/v1/models/other")[0] == 404
    status, text, _ = ask(port, route, {"instances": CANDIDATES})
    assert status == 400 and "error" in json.loads(text)
    assert ask(port, route, {"instances": CANDIDATES * 2, "context": CONTEXT})[0] == 413
    assert ask(port, "/metrics", token="wrong")[0] == 401
    metrics = ask(port, "/metrics")[1]
    for name in ("requests_total", "request_seconds", "score", "column_unseen_share", "model_workers"):
        assert f"dlrm_{name}" in metrics, name


def ads_client(port):
    text = ask(port, "/v1/models/ads:predict", {"instances": [{"ad": "ad1", "site": "news", "price": None}]})[1]
    (probability,) = json.loads(text)["predictions"]
    assert 0 < probability < 1


def server():
    os.environ["DLRM_PIPELINE_TOKEN"] = "secret"
    flags = (
        f"--host 127.0.0.1 --name shop --watch --workers 1 --max-rows 3 --max-body-bytes 9000 --max-queue 4 {TABLES}"
    )
    while_serving(lambda port: succeed(f"serve shop-run --port {port} {flags}"), shop_client)
    while_serving(lambda port: dp.serve("model", host="127.0.0.1", port=port, name="ads"), ads_client)


if __name__ == "__main__":
    SCRIPTS = Path(sys.argv[1])
    first, _ = write_log("a.csv", 400, seed=0), write_log("b.csv", 100, seed=1)
    preprocessing_flags(first)
    pd.read_csv("shop/events.csv").tail(5).to_csv("few.csv", index=False)
    training_flags()
    scoring_flags(first)
    own_loop_and_estimator(first)
    daily_flags(first)
    requests_and_results()
    server()
    print("Every name and flag works.")
