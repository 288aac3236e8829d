"""Options of `embeddings`."""

from dataclasses import dataclass

from dlrm_pipeline.options.base import Options, option


@dataclass(frozen=True, kw_only=True)
class EmbeddingsOptions(Options):
    member: int = option(1, "which model of an ensemble to take them from; 1 is the best", least=1)
    overwrite: bool = option(False, "replace a file that this command did not write")
