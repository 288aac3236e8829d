"""What `check`, `compare` and `calibrate` share: the new rows that they score, and the result that they return."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.base.console import Console, DisplayTable, Summary
from dlrm_pipeline.base.durations import HOUR
from dlrm_pipeline.checks.drift import ValueCounts
from dlrm_pipeline.checks.outcome_tests import SampledOutcome
from dlrm_pipeline.checks.profile import raw_rows, sample_size, sampled_outcomes
from dlrm_pipeline.encoding.census import RowCensus
from dlrm_pipeline.errors import PipelineWarning
from dlrm_pipeline.metrics.collector import RandomSample, ScoreCollector
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.options.scoring import DailyOptions
from dlrm_pipeline.scoring.refresh import add_events
from dlrm_pipeline.scoring.scorer import Scorer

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


def as_served(scorer: Scorer, inputs: Any, options: DailyOptions) -> Scorer:
    """The model as `refresh` would keep it while these labelled rows come in. Each row reads only earlier ones.

    With the counters of yesterday, a gate would judge what the model falls back to, and not what it serves.
    """
    if not scorer.encoder.schema.having("counter"):
        return scorer
    with warnings.catch_warnings(action="ignore", category=PipelineWarning):  # Scoring reads the rows again, and warns.
        return scorer.with_encoder(scorer.encoder.with_enrichers(add_events(scorer.encoder, inputs, options)[0]))


def on_equal_terms(scorers: list[Scorer], inputs: Any, options: DailyOptions) -> list[tuple[Scorer, bool]]:
    """Each model `as_served`, and whether it lacks events that another has.

    A newer model's counters hold more days, which would hide that its weights are worse. So all read the freshest ones.
    """
    served = [as_served(scorer, inputs, options) for scorer in scorers]
    counted = [index for index, scorer in enumerate(scorers) if scorer.encoder.schema.having("counter")]
    latest = {index: scorers[index].encoder.latest_event or 0 for index in counted}
    results = [(scorer, False) for scorer in served]
    for index in (index for index in counted if latest[index] < max(latest.values()) - HOUR):
        own, freshest = served[index].encoder, served[max(latest, key=latest.__getitem__)].encoder.enrichers
        following = {name: one for name, one in own.enrichers.items() if one.follows_events}
        shared = {name: one.with_state_of(freshest[name]) for name, one in following.items() if name in freshest}
        fitting = {name: one for name, one in shared.items() if one is not None}
        results[index] = served[index].with_encoder(own.with_enrichers(fitting)), len(fitting) < len(following)
    return results


def census_for(scorer: Scorer) -> RowCensus:
    """A run has learned the earlier days of its dataset only if it started from another."""
    return RowCensus(scorer.encoder, with_ancestors=scorer.is_continued)


class NewRows:
    def __init__(self, scorer: Scorer, inputs: Any, options: DailyOptions, labelled: bool) -> None:
        self.schema = schema = scorer.encoder.schema
        self.census, scorer = census_for(scorer), as_served(scorer, inputs, options) if labelled else scorer
        self.count, self.value_counts = 0, ValueCounts(scorer.encoder)
        self._sample, collector = RandomSample(sample_size(schema)), ScoreCollector(schema.outcomes)
        with Console(options.is_silent).progress("score", None, "rows") as progress:
            for block, predictions in scorer.score_blocks(inputs, options, labelled, counts=self.value_counts):
                if labelled:
                    collector.add(Scores.of(schema.outcomes, predictions, block.arrays))
                self.census.add(block.parsed)
                times = {} if block.parsed.seconds is None else {"seconds": block.parsed.seconds}
                self._sample.add(raw := raw_rows(schema, block.arrays | times | {"predictions": predictions}))
                self.count += count_rows(raw)
                progress.advance(count_rows(raw))
        self.labelled = collector.result() if collector.rows else None
        """The metrics of all rows, and a large sample of their scores."""

    @property
    def sample(self) -> Arrays:
        """A sample of the encoded rows, with their predictions, and in a log with a time their `seconds`."""
        return self._sample.rows()

    def outcomes(self) -> list[SampledOutcome]:
        return sampled_outcomes(self.schema, self.sample["predictions"], self.labelled)
