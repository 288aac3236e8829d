"""Scoring new raw rows once, and keeping what is needed to compare them with a profile."""

from typing import Any

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.encoding.drift import ValueCounts
from dlrm_pipeline.evaluation.sampling import ScoreCollector
from dlrm_pipeline.metrics.sampling import RandomSample
from dlrm_pipeline.monitoring.outcomes import SampledOutcome
from dlrm_pipeline.monitoring.profile import raw_rows, sample_size, sampled_outcomes
from dlrm_pipeline.options.monitoring import DailyOptions
from dlrm_pipeline.serving.scorer import Scorer


class NewRows:
    def __init__(self, scorer: Scorer, inputs: Any, options: DailyOptions, labelled: bool) -> None:
        self.schema = schema = scorer.encoder.schema
        self.count, self.value_counts = 0, ValueCounts(scorer.encoder)
        self._sample, collector = RandomSample(sample_size(schema)), ScoreCollector(schema)
        with Console(options.is_silent).progress("score", None, "rows") as progress:
            for block, predictions in scorer.score_blocks(inputs, options, labelled, counts=self.value_counts):
                if labelled:
                    collector.add(predictions, block.arrays)
                self._sample.add(raw := raw_rows(schema, block.arrays | {"predictions": predictions}))
                self.count += count_rows(raw)
                progress.advance(count_rows(raw))
        self.labelled = collector.result() if collector.rows else None
        """The metrics of all rows, and a large sample of their scores."""

    @property
    def sample(self) -> Arrays:
        """Of the encoded rows, with their predictions."""
        return self._sample.rows()

    def outcomes(self) -> list[SampledOutcome]:
        return sampled_outcomes(self.schema, self.sample["predictions"], self.labelled)
