import pytest

import dlrm_pipeline as dp
from tests.support import numbered


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    """A prime count of numbered rows in three files."""
    folder, frame = tmp_path_factory.mktemp("numbered"), numbered(1009)
    paths = [folder / name for name in ("a.csv", "b.csv.gz", "c.parquet")]
    frame[:400].to_csv(paths[0], index=False)
    frame[400:700].to_csv(paths[1], index=False)
    frame[700:].to_parquet(paths[2], index=False)
    return paths


@pytest.fixture(scope="package")
def counted(files):
    return dp.preprocess(files, files[0].parent / "data", dense="amount", split="100/0/0", quiet=True)
