"""What --label, --positive and --given say about several outcomes."""

import re
from collections.abc import Sequence

from dlrm_pipeline.errors import PipelineError, listing, typed, warn
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.preprocessing.roles.label import names_only_clicks, with_meaning
from dlrm_pipeline.preprocessing.roles.sample import Sample
from dlrm_pipeline.preprocessing.roles.values import Guess
from dlrm_pipeline.reading.binding import find_column, spelled_as

_NAMED_POSITIVE = re.compile(r"\s*(?P<name>[^<>=]+?)\s*(?:=(?P<values>.*)|(?P<threshold>[<>].*))", re.DOTALL)


def complete(
    labels: list[Guess], targets: list[Guess], sample: Sample, options: PreprocessOptions, has_weight: bool
) -> list[Guess]:
    """Each outcome with its place, its condition and, for a label, what means a click."""
    if options.impressions and not labels:
        raise PipelineError("--impressions goes with a label that counts clicks. To weigh a target, use --weight.")
    positives = _positives_by_label(options, [guess.column.name for guess in labels], sample)
    outcomes = []
    for order, guess in enumerate(labels):
        positive = positives.get(guess.column.name)
        guess = with_meaning(guess, sample, options, positive, has_weight).with_settings(order=order)
        only_clicks = order and positive is not None and names_only_clicks(guess, sample)
        outcomes.append(guess.with_settings(empty_means_no=True) if only_clicks else guess)
    outcomes += [guess.with_settings(order=order) for order, guess in enumerate(targets)]
    conditions = _conditions(options, [guess.column.name for guess in outcomes])
    return [guess.with_settings(given=conditions.get(guess.column.name, guess.column.given)) for guess in outcomes]


def _positives_by_label(options: PreprocessOptions, labels: Sequence[str], sample: Sample) -> dict[str, str]:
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


def _conditions(options: PreprocessOptions, outcomes: Sequence[str]) -> dict[str, str]:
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
        follower, condition = (spelled_as(name, outcomes) for name in names)
        if found.setdefault(follower, condition) != condition:
            raise PipelineError(
                f"--given makes {follower} follow both {found[follower]} and {condition}. Keep the nearer of the two."
            )
    return found
