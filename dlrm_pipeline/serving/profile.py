"""The profile of a loaded model."""

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.monitoring.profile import build_profile
from dlrm_pipeline.serving.scorer import Scorer
from dlrm_pipeline.storage.profile import Profile, read_profile
from dlrm_pipeline.storage.run import RunFolder


def find_profile(scorer: Scorer) -> Profile | None:
    """The one that was saved with it, or else one made from its dataset, if that is still there."""
    folder = getattr(scorer, "folder", None)
    if folder and (saved := read_profile(folder.folder if isinstance(folder, RunFolder) else folder)):
        return saved
    try:
        data = scorer.training_data()
    except PipelineError:
        return None
    return build_profile(data, scorer.score_outcomes)
