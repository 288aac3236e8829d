"""Finding the labels, and what --label, --positive and --given say about them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from dlrm_pipeline.cells.numbers import as_number, composed_key
from dlrm_pipeline.columns.column import Guess, make_column
from dlrm_pipeline.columns.guessing import Values
from dlrm_pipeline.columns.number import is_number
from dlrm_pipeline.errors import PipelineError, listing, typed, warn
from dlrm_pipeline.options.preprocessing import ALL_POSITIVE, PreprocessOptions
from dlrm_pipeline.preprocessing.roles.sample import Sample
from dlrm_pipeline.reading.binding import find_column, spelled_as
from dlrm_pipeline.reading.header import LABEL_NAMES, looks_like_label
from dlrm_pipeline.reading.labels import THRESHOLD, bare_spelling, passes_threshold, positive_values
from dlrm_pipeline.reading.source import FieldRequest, Source, is_valid_unicode


def label_by_name(source: Source, free: list[str], sample: Sample) -> Guess | None:
    found = [name for name in free if name.lower() in LABEL_NAMES]
    if len(found) > 1:
        found = [name for name in found if looks_like_label(sample.head[name])] or found
    if len(found) > 1:
        raise PipelineError(f"{source.name}: any of {listing(found)} could be the label. Pass --label COL.")
    return Guess(make_column(found[0], "label"), "its name") if found else None


def label_by_position(source: Source, free: list[str], sample: Sample, advice: Callable[[], str]) -> Guess:
    """`free` holds the columns that have no role and are no row ids. `advice` may say where else the clicks are."""
    sample.read(free)
    two_valued = [name for name in free if len(set(sample[name])) == 2]
    # Those that are written as labels usually are come first, and of those the last, where labels usually stand.
    two_valued.sort(key=lambda name: (not looks_like_label(sample[name]), -free.index(name)))
    if not source.named and free and free[0] in source.columns[:2] and looks_like_label(sample.head[free[0]]):
        others = [name for name in two_valued if name != free[0] and looks_like_label(sample[name])]
        doubt = (
            f"{source.name} has no header, so {free[0]} is taken as the label, though {listing(others, 4)} could be "
            f"one too. Pass {typed('--label', free[0])} to confirm it, or name the other with --label."
        )
        return Guess(make_column(free[0], "label"), "first column, two values", doubt if others else "")
    described = [f"{name} ({' or '.join(repr(cell[:20]) for cell in sorted({*sample[name]}))})" for name in two_valued]
    candidates = f"These have two values: {listing(described, 8)}." if two_valued else "No column has just two values."
    remedy = advice() or (
        f"Name it with --label COL. {candidates} If the clicks are in another table, pass --clicks FILE:KEY. "
        f"{ALL_POSITIVE} Rows without labels, such as Kaggle's test.txt, are for predict."
    )
    raise PipelineError(f"{source.name} has no label column among {listing(source.columns, 6)}. {remedy}")


def unused_labels(free: list[str], sample: Sample) -> Iterator[Guess]:
    """Where only amounts are predicted, a column such as `click` is most likely an outcome too, and no input."""
    for name in free:
        if name.lower() in LABEL_NAMES and looks_like_label(sample.head[name]):
            doubt = (
                f"Column {name} looks like a label, and is left out. To predict it too, pass {typed('--label', name)}; "
                f"to learn from it, {typed('--categorical', name)}; to confirm, {typed('--ignore', name)}."
            )
            yield Guess(make_column(name, "ignore"), "a label that --label does not name", doubt)


def names_only_clicks(guess: Guess, sample: Sample) -> bool:
    """Whether every value of a label is one of --positive, so that an empty cell is its only way to say no."""
    label, cells = guess.column, Values(guess.column.name, sample[guess.column.name]).counts
    if label.form == "threshold":
        return all(passes_threshold(label, np.array([as_number(cell) for cell in cells])))
    return set(map(composed_key, cells)) <= set(map(composed_key, positive_values(label)))


def with_meaning(
    guess: Guess, sample: Sample, options: PreprocessOptions, positive: str | None, has_weight: bool
) -> Guess:
    """The label with the form that --positive, --impressions or its own values give it."""
    label, reason, doubt = guess
    if options.impressions and (clashing := options.changed_flags("positive", "weight")):
        raise PipelineError(
            f"--impressions counts the label's clicks and weighs the rows. Leave out {listing(clashing)}."
        )
    if positive is not None:
        return _with_positive(guess, sample, positive)
    if options.impressions or (has_weight and not label.form and label.positive is None):
        values = Values(label.name, sample[label.name])
        fractions = values.share(lambda cell: 0 < as_number(cell) < 1)
        if fractions > 0.01 and not values.share(lambda cell: as_number(cell) > 1 and not cell.endswith("%")):
            return Guess(make_column(label.name, "label", "rate"), f"{reason}; rates from 0 to 1", doubt)
    return Guess(make_column(label.name, "label", "count"), reason, doubt) if options.impressions else guess


def _with_positive(guess: Guess, sample: Sample, positive: str) -> Guess:
    if not is_valid_unicode(positive) or not positive.strip(", "):
        raise PipelineError(f"--positive {positive!r} is empty or is not valid Unicode. Type it again.")
    name = guess.column.name
    keys = {cell: composed_key(cell) for cell, _ in Counter(sample[name]).most_common()}
    occurring, whole = set(keys.values()), composed_key(positive)
    values = Values(name, sample[name])
    is_numeric = not values or values.mostly(is_number, 0.5)
    # A value of the label may itself look like a threshold or hold a comma.
    if THRESHOLD.fullmatch(positive) and whole not in occurring and is_numeric:
        return guess._replace(column=make_column(name, "label", "threshold", positive=positive))
    parts = {composed_key(part) for part in positive.split(",")} - {0}
    if whole not in occurring and not parts <= occurring:
        occurring |= _occurring(sample, name, {whole, *parts})
    label = make_column(
        name, "label", "values" if "," in positive and whole not in occurring else "", positive=positive
    )
    clicks = positive_values(label)
    others = [cell for cell, key in keys.items() if key not in map(composed_key, clicks)]
    doubt = guess.doubt
    if absent := [value for value in clicks if composed_key(value) not in occurring]:
        doubt = f"--positive names {_quoted(absent)}, which never occurs in column {name}. It holds {_quoted(keys)}."
        if absent == clicks:
            raise PipelineError(f"{doubt} Name one or more of those.")
        # A second spelling may be meant for the held-out files.
        if all(bare_spelling(value) in map(bare_spelling, {*clicks} - {*absent}) for value in absent):
            doubt = guess.doubt
    return Guess(label, f"{guess.reason}; no click: {_quoted(others, 4)}", doubt)


def _quoted(cells: Iterable[str], most: int = 8) -> str:
    return listing((repr(cell[:30]) for cell in cells), most)


def _occurring(sample: Sample, name: str, wanted: set[int]) -> set[int]:
    """The wanted keys that the column holds anywhere. Clicks may be too rare to be in the sample."""
    found: set[int] = set()
    for source in sample.sources:
        request = FieldRequest([], [source.columns.index(name)], [], len(source.columns), compose_accents=True)
        for block in (block for piece in source.pieces(1 << 24) for block in source.cells(piece, request)):
            found |= {key for key in wanted if (block.keys[0] == np.uint64(key)).any()}
            if found == wanted:
                return found
    return found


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
