import json

import numpy as np
import pytest

from tests.golden.jobs import EXPECTED, JOBS, results_of

# Processors round differently, and training carries that on.
_TOLERANCE = 2e-3


@pytest.mark.parametrize("name", JOBS)
def test_a_seeded_job_gives_its_pinned_results(name, tmp_path):
    found, expected = results_of(name, tmp_path), json.loads(EXPECTED.read_text())[name]
    assert found.pop("arrays") == expected.pop("arrays")
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=_TOLERANCE, err_msg=key)
