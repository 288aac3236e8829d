"""The speed of `explain`, and how far its shares are from those of many more orders.

python -m benchmarks.explain RUN INPUT.csv
"""

import argparse
import time

import numpy as np
import pandas as pd

import dlrm_pipeline as dp

TIMED_ROWS, COMPARED_ROWS = 2048, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("input")
    parser.add_argument("--reference", type=int, default=256, help="the orders of the reference")
    arguments = parser.parse_args()
    run = dp.load(arguments.run, threads=1)
    rows = pd.read_csv(arguments.input, nrows=TIMED_ROWS, dtype=str, keep_default_na=False)
    reference = dp.explain(run, rows[:COMPARED_ROWS], samples=arguments.reference, quiet=True).to_numpy()[:, 2:]
    started = time.process_time()
    shares = dp.explain(run, rows, quiet=True).to_numpy()[:COMPARED_ROWS, 2:]
    seconds = time.process_time() - started
    error = np.sqrt(np.mean((shares - reference) ** 2) / np.mean(reference**2))
    same = np.mean(np.abs(shares).argmax(1) == np.abs(reference).argmax(1))
    print(f"{shares.shape[1]} columns: {len(rows) / seconds:,.0f} rows per CPU second, with the set-up")
    print(f"RMS error: {error:.1%} of the RMS share. The largest share is in the same column in {same:.0%} of rows.")


if __name__ == "__main__":
    main()
