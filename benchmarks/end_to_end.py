"""Whole processes, from raw rows to the test AUC that facebookresearch/dlrm ends at."""

import itertools
import shutil
import statistics
import sys
from pathlib import Path

import dlrm_pipeline as dp
from benchmarks.measure import generated, parser, run_process, script, workspace

_KAGGLE_SETTINGS = (
    "--arch-sparse-feature-size=16 --arch-mlp-bot=13-512-256-64-16 --arch-mlp-top=512-256-1 --data-generation=dataset "
    "--data-set=kaggle --loss-function=bce --round-targets=True --learning-rate=0.1 --mini-batch-size=128 "
    "--print-freq=1024 --test-freq=1000000000 --test-mini-batch-size=16384 --test-num-workers=0"
)
_RANGE = 10_000_000


def reference(checkout: Path, log: Path, data: Path, folder: Path) -> tuple[float, float]:
    """Its seconds, and the AUC of the model that it saved on the test rows of the same split."""
    folder.mkdir()
    (folder / "train.txt").symlink_to(log.resolve())
    files = [
        f"--raw-data-file={folder}/train.txt",
        f"--processed-data-file={folder}/kaggleAdDisplayChallenge_processed.npz",
    ]
    settings = [*_KAGGLE_SETTINGS.split(), f"--max-ind-range={_RANGE}", f"--save-model={folder}/model.pt"]
    usage = run_process([sys.executable, checkout.resolve() / "dlrm_s_pytorch.py", *files, *settings], cwd=folder)
    run = dp.import_checkpoint(
        folder / "model.pt", folder / "run", dictionaries=folder, max_ind_range=_RANGE, quiet=True
    )
    rows = dp.open_data(data).rows
    with log.open() as lines, (folder / "test.txt").open("w") as test:
        test.writelines(itertools.islice(lines, rows["train"], rows["train"] + rows["test"]))
    return usage.seconds, dp.evaluate(run, folder / "test.txt", quiet=True)["auc"]


def ours(log: Path, scratch: Path, *flags: object) -> tuple[float, float]:
    for name in ("data", "run"):
        shutil.rmtree(scratch / name, ignore_errors=True)
    seconds = run_process(script("preprocess", log, "--out", scratch / "data", "--split", "kaggle")).seconds
    seconds += run_process(script("train", "--data", scratch / "data", "--out", scratch / "run", *flags)).seconds
    return seconds, dp.load(scratch / "run").metrics["test"]["auc"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--reference", type=Path, required=True, help="a checkout of facebookresearch/dlrm")
    arguments.add_argument("--log", type=Path, help="a Criteo log (default: 1 M generated rows)")
    options = arguments.parse_args()
    with workspace(options.work) as scratch:
        log = options.log or generated(scratch, 1_000_000)
        defaults = ours(log, scratch, "--trials", 1)
        their_seconds, target = reference(options.reference, log, scratch / "data", scratch / "reference")

        def report(name: str, seconds: float, auc: float) -> None:
            print(f"{name}: AUC {auc:.4f} in {seconds:.1f} s, {their_seconds / seconds:.1f}x", flush=True)

        report("reference", their_seconds, target)
        report("ours, --trials 1", *defaults)
        for steps in (round(8 * 1.5**power) for power in range(16)):
            flags = ("--max-steps", steps, "--no-report")
            if (auc := ours(log, scratch, *flags)[1]) >= target:
                seconds = statistics.median(ours(log, scratch, *flags)[0] for _ in range(options.repeats))
                report(f"ours, --max-steps {steps} --no-report", seconds, auc)
                return
        print("No short run reached the reference's AUC.")


if __name__ == "__main__":
    main()
