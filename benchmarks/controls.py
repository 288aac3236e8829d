"""What --position gains on generated logs, and what --monotone costs on a data set, beside LightGBM.

A set is a folder as for benchmarks.accuracy. Each number whose rank correlation with the label is over 0.1 in size is
constrained in that direction.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dlrm_pipeline as dp
from benchmarks.measure import parser, workspace
from benchmarks.peer_learners import read_splits
from dlrm_pipeline.base.console import format_table

QUIET: dict[str, Any] = {"quiet": True, "overwrite": True}
# For each old ranker: how much it goes by an item's quality, by a hunch that is unrelated to that, and by chance. The
# last number is how much users differ in their tastes, which the ranker then knows.
RANKERS = {
    "a hunch, fixed slots": (0, 1, 0, 0),
    "a hunch": (0, 1, 0.4, 0),
    "mostly quality": (0.8, 0.6, 0.4, 0),
    "each user's taste": (0.5, 0.9, 0.7, 0.7),
}
_ROWS, _ITEMS, _USERS, _SLOTS = 200_000, 200, 50, 10


def ranked_log(skill: float, hunch: float, chance: float, taste: float) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows, and each one's true probability in the top slot."""
    random = np.random.default_rng(0)
    quality, hunches, style = random.normal(size=(3, _ITEMS))
    users, items = random.integers(0, _USERS, _ROWS), random.integers(0, _ITEMS, _ROWS)
    liking = taste * random.normal(size=_USERS)[users] * style[items]
    belief = skill * quality[items] + hunch * hunches[items] + liking + chance * random.normal(size=_ROWS)
    slots = _SLOTS - pd.qcut(belief, _SLOTS, labels=False)
    at_top = 1 / (1 + np.exp(1 - 0.7 * quality[items] - liking))
    clicks = random.random(_ROWS) < at_top / slots**0.8
    return pd.DataFrame({"user_id": users, "item_id": items, "slot": slots, "label": clicks}), at_top


def measure_position(scratch: Path) -> None:
    ways: dict[str, tuple[str, int | None]] = {
        "left out": ("ignore", None),
        "a number, set to 1": ("dense", None),
        "--position": ("position", None),
        "with --trials 1": ("position", 1),
    }
    table = []
    for name, settings in RANKERS.items():
        (log, at_top), cells = ranked_log(*settings), []
        for role, trials in ways.values():
            data = dp.preprocess(log, scratch / "data", **{role: "slot"}, **QUIET)
            scores = dp.train(data, scratch / "run", trials=trials, **QUIET).predict(log.assign(slot=1))
            correlation = pd.Series(scores).corr(pd.Series(at_top), method="spearman")
            cells.append(f"{correlation:.2f} / {scores.mean() / at_top.mean():.2f}")
        table.append([name, *cells])
    print("The rank correlation with the true probability in the top slot / the mean score over its mean")
    print(format_table(["the old ranker went by", *ways], table))


def measure_monotone(folder: Path, scratch: Path) -> None:
    import lightgbm
    from sklearn.metrics import log_loss, roc_auc_score

    data = dp.preprocess(
        folder / "train.csv", scratch / "data", val=folder / "val.csv", test=folder / "test.csv", **QUIET
    )
    numeric = list(data.schema.scalars)
    train, val, (rows, labels) = read_splits(folder, data.schema.label.name, "", numeric)
    correlations = train[0][numeric].corrwith(train[1], method="spearman")
    signs = {name: int(np.sign(value)) for name, value in correlations.items() if abs(value) > 0.1}
    kinds = {name: pd.CategoricalDtype(train[0][name].unique()) for name in rows if name not in numeric}

    def trees(constraints: dict[str, int]) -> Any:
        model = lightgbm.LGBMClassifier(n_estimators=3000, verbose=-1)
        model.set_params(monotone_constraints=[constraints.get(name, 0) for name in rows])
        judged, stop = [(val[0].astype(kinds), val[1])], lightgbm.early_stopping(50, verbose=False)
        model.fit(train[0].astype(kinds), train[1], eval_set=judged, callbacks=[stop])
        return lambda given: model.predict_proba(given.astype(kinds))[:, 1]

    def ours(constraints: dict[str, int]) -> Any:
        return dp.train(data, scratch / "run", monotone=constraints, **QUIET).predict

    table = []
    for learner, fit in {"LightGBM": trees, "ours": ours}.items():
        for constraints in ({}, signs):
            scores = (predict := fit(constraints))(rows)
            moves = [sign * (predict(rows.assign(**{name: rows[name] + 1})) - scores) for name, sign in signs.items()]
            figures = roc_auc_score(labels, scores), log_loss(labels, scores), np.mean(np.array(moves) < 0)
            table.append([learner, len(constraints), *map("{:.4f}".format, figures)])
    print(format_table([folder.name, "constraints", "AUC", "log loss", "rises by 1 that go the wrong way"], table))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--set", type=Path, help="measure --monotone on this set, in place of --position")
    given = arguments.parse_args()
    with workspace(given.work) as scratch, warnings.catch_warnings(action="ignore"):
        measure_monotone(given.set, scratch) if given.set else measure_position(scratch)


if __name__ == "__main__":
    main()
