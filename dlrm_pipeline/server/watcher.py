"""`--watch`: noticing a new model, and swapping it in only if it can take over."""

import gc
import sys
import threading

from dlrm_pipeline.base.console import Console, printable
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.server.service import ModelSource, ServedModel, Service

_SECONDS_BETWEEN_LOOKS = 0.25


class Watcher:
    def __init__(self, source: ModelSource, loaded_state: object, service: Service, console: Console) -> None:
        self.source, self.service, self.console = source, service, console
        self._tried = self._seen = loaded_state
        self._candidate: ServedModel | None = None
        """A sound model that could not score the callers' rows. It is tried again, since they may add a column."""
        self._refusal = ""

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                self._look()
            except Exception as error:  # Whatever is wrong with the new model, the old one must go on serving.
                self._refuse(str(error) if isinstance(error, PipelineError) else repr(error))

    def _look(self) -> None:
        before, self._seen = self._seen, self.source.state()
        if self._seen == before and self._seen != self._tried:  # Files that are still changing are left alone.
            self._tried, self._candidate, self._refusal = self._seen, None, ""
            self._candidate = self.source.load(finished_only=True)
        if self._candidate is not None:
            self._check_can_take_over(self._candidate)
            self._swap(self._candidate)
            self._candidate = None
            gc.collect()  # A model holds reference cycles, and little else here would start a collection.

    def _check_can_take_over(self, candidate: ServedModel) -> None:
        old = self.service.model
        if candidate.scorer.output_names != old.scorer.output_names:
            self._candidate = None
            raise PipelineError(
                f"It predicts {listing(candidate.scorer.output_names)}, and callers expect "
                f"{listing(old.scorer.output_names)}. Restart the server to change that."
            )
        try:
            candidate.check(self.service.latest_request or old.empty_request())
        except PipelineError as error:
            raise PipelineError(f"It is swapped in once it can score the latest request: {error}") from error

    def _swap(self, candidate: ServedModel) -> None:
        is_new = candidate.version != self.service.model.version
        self.service.model, self.service.refusal = candidate, None
        if is_new:
            self.service.metrics.count_swap("done")
            self.console.say(f"Now serving version {candidate.version}.")

    def _refuse(self, reason: str) -> None:
        self.service.refusal = reason
        if not self._refusal:
            self.service.metrics.count_swap("refused")
            # Python shows a repeated warning only once, and each refusal belongs in the log.
            kept = f"Version {self.service.model.version} goes on serving, and not the new model in {self.source.path}"
            print(printable(f"warning: {kept}. {reason}"), file=sys.stderr, flush=True)
        self._refusal = reason
