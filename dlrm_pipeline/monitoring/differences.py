"""One measured difference between new rows and the profile, and the limits that it is judged by."""

from dataclasses import dataclass

from dlrm_pipeline.monitoring.distributions import Distance

LIMITS = {
    "missing": 0.6,
    "unseen": 0.5,
    "zeros": 0.8,
    "numbers": 0.3,
    "categories": 0.4,
    "constant": 0.9,
    "scores": 0.25,
    "calibration": 0.3,
    "bias": 1.0,
    "ranking": 1 / 3,
}
"""For each kind of difference, the distance up to which it is ordinary drift. docs/monitoring.md explains each."""
_SHARE_OF_LIMIT_TO_NOTE = 0.5


@dataclass(frozen=True)
class Difference:
    column: str
    kind: str
    distance: Distance
    limit: float
    description: str
    """What was found and what was expected, in a sentence that follows the column's name."""

    @property
    def is_broken(self) -> bool:
        return self.distance.beyond_chance > self.limit

    @property
    def has_drifted(self) -> bool:
        return self.distance.beyond_chance > self.limit * _SHARE_OF_LIMIT_TO_NOTE


def format_number(value: float) -> str:
    """Four significant digits, with no exponent at the sizes that logs hold."""
    return f"{float(f'{value:.4g}'):,.12g}"
