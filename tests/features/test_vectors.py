from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import AS_READ, SMALL, assert_same_arrays, assert_same_weights


@pytest.fixture(scope="module")
def frame():
    """Only the vector tells the label."""
    random = np.random.default_rng(0)
    vectors = random.normal(100, 5, (900, 5)).round(3)
    return pd.DataFrame(
        {
            "=image": [None if row % 50 == 7 else vector for row, vector in enumerate(vectors)],
            "price": [f"${value:.2f}" for value in random.lognormal(size=900)],
            "tags": ["{" + ",".join(random.choice(list("abcde"), row % 4)) + "}" for row in range(900)],
            "label": (vectors[:, 1] - vectors[:, 4] + random.normal(0, 3, 900) > 0).astype(int),
        }
    )


def test_a_vector_follows_the_numbers_however_it_is_written(prepare, frame):
    data, vectors = prepare(frame, **AS_READ), frame["=image"]
    dense, _, _ = data.train[:8]
    np.testing.assert_allclose(dense[:7, 1:], np.stack(vectors[:7]), rtol=1e-6)
    assert np.isnan(dense[7, 1:]).all() and data.summary().columns["kind"].tolist()[:2] == ["numeric", "vector"]
    for write in (str, lambda vector: str(vector.tolist()), lambda vector: " ".join(map(str, vector))):
        text = frame.assign(**{"=image": vectors.map(write, na_action="ignore")}).to_csv(index=False)
        assert_same_arrays(prepare(text, **AS_READ), data)
    with pytest.raises(dp.PipelineError, match=r"row 900, column =image: .* is not a vector of 5 numbers"):
        prepare(frame.assign(**{"=image": [*vectors[:-1], np.ones(4)]}))


@pytest.mark.filterwarnings("error::dlrm_pipeline.PipelineWarning")
def test_a_vector_is_learned_resumed_exported_and_scored(prepare, fit, frame, tmp_path):
    data, options = prepare(frame), {"epochs": 8, "learning_rate": 0.01}
    run = fit(data, **options)
    with redirect_stdout(InterruptAfterOneEpoch()), pytest.raises(KeyboardInterrupt):
        dp.train(data, tmp_path / "resumed", **SMALL | options | {"quiet": False})
    assert_same_weights(dp.train(None, tmp_path / "resumed", resume=True, quiet=True, no_report=True), run)
    assert run.metrics["test"]["auc"] > 0.85
    scores = dp.load(run.path).predict(frame[-90:])
    np.testing.assert_allclose(run.model(dp.collate(data.test[:])).sigmoid().detach(), scores, atol=1e-6)
    exported = dp.export(run, tmp_path / "export", quiet=True)
    np.testing.assert_allclose(exported.predict(frame[-90:]), scores, atol=1e-5)
    sample = pd.read_csv(path := exported.path / "sample.csv")
    np.testing.assert_allclose(exported.predict(path), sample.expected_probability, atol=1e-6)
    assert sample.tags.str.contains(r"^\{'\w+', '\w+'").any()
