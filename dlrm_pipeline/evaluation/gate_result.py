"""What `check`, `compare` and `calibrate` return."""

import math
from collections.abc import Sequence
from typing import Any

from dlrm_pipeline.base.display import DisplayTable, Summary

NOT_HEALTHY = 3
"""The exit status for a finding. Errors have 1 and 2."""


class GateResult(Summary):
    """Tables and notes for people, and for a scheduler the same as JSON and an exit status."""

    def __init__(
        self, tables: dict[str, DisplayTable], notes: Sequence[str], content: dict[str, Any], passed: bool
    ) -> None:
        super().__init__(tables, notes)
        self._content, self.passed = content, passed

    @property
    def exit_status(self) -> int:
        return 0 if self.passed else NOT_HEALTHY

    def to_json(self) -> dict[str, Any]:
        return dict(_finite(self._content))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), "passed", "exit_status", "to_json"]


def _finite(value: Any) -> Any:
    """A copy with None for each number that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
