"""What --label, --positive and --given say about several outcomes."""

import re
from collections.abc import Sequence

from dlrm_pipeline.errors import PipelineError, listing, typed, warn
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.preprocessing.roles.sample import Sample
from dlrm_pipeline.reading.binding import find_column

_NAMED_POSITIVE = re.compile(r"\s*(?P<name>[^<>=]+?)\s*(?:=(?P<values>.*)|(?P<threshold>[<>].*))", re.DOTALL)


def positives_by_label(options: PreprocessOptions, labels: Sequence[str], sample: Sample) -> dict[str, str]:
    """An entry of --positive is for the first label, unless it begins with a label's name: `paid=Y` or `stars>=4`."""
    if options.positive and not labels:
        raise PipelineError("--positive says what means a click, and there is no label. Name one with --label.")
    positives: dict[str, str] = {}
    for entry in options.positive:
        name, positive = labels[0], entry
        found = _NAMED_POSITIVE.fullmatch(entry)
        index = find_column(found["name"], labels) if found else None
        # A value of the first label may itself read `income=large`.
        if found and index is not None and entry not in sample[name]:
            name, positive = labels[index], found["threshold"] or found["values"]
        if positives.get(name, positive) != positive:
            warn(f"--positive is given twice for {name}, as {positives[name]!r} and {positive!r}. The last one counts.")
        positives[name] = positive
    return positives


def conditions(options: PreprocessOptions, outcomes: Sequence[str]) -> dict[str, str]:
    """For each outcome that --given names, the label that it follows."""
    found: dict[str, str] = {}
    for entry in ",".join(options.given).split(",") if options.given else ():
        names = [name.strip() for name in entry.split("=")]
        if len(names) != 2 or not all(names):
            raise PipelineError(f"--given takes an outcome and the label before it, as in paid=click, not {entry!r}.")
        for name in names:
            if find_column(name, outcomes) is None:
                raise PipelineError(
                    f"{typed('--given', entry)} names {name}, and the outcomes are {listing(outcomes)}. Add it to "
                    "--label, or for an amount to --target."
                )
        follower, condition = (outcomes[find_column(name, outcomes) or 0] for name in names)
        if found.setdefault(follower, condition) != condition:
            raise PipelineError(
                f"--given makes {follower} follow both {found[follower]} and {condition}. Keep the nearer of the two."
            )
    return found
