"""These have moved to `base/simd.py`."""

from dlrm_pipeline.base.simd import add_scaled, at, copy_scaled, sum_of_squares

__all__ = ["add_scaled", "at", "copy_scaled", "sum_of_squares"]
