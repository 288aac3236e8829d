"""Finding the label, and what its values mean."""

import dataclasses
from collections import Counter

import numpy as np

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.preprocessing.roles.numbers import is_number
from dlrm_pipeline.preprocessing.roles.sample import Sample
from dlrm_pipeline.preprocessing.roles.values import Guess, Values
from dlrm_pipeline.reading import naming
from dlrm_pipeline.reading.source import FieldRequest, Source, is_valid_unicode
from dlrm_pipeline.reading.values.labels import THRESHOLD, positive_values
from dlrm_pipeline.reading.values.markers import key_of
from dlrm_pipeline.schema import Column


def label_by_name(source: Source, free: list[str], sample: Sample) -> Guess | None:
    found = [name for name in free if name.lower() in naming.LABEL_NAMES]
    if len(found) > 1:
        found = [name for name in found if naming.looks_like_label(sample.head[name])] or found
    if len(found) > 1:
        raise PipelineError(f"{source.name}: any of {listing(found)} could be the label. Pass --label COL.")
    return Guess(Column(found[0], "label"), "its name") if found else None


def label_by_position(source: Source, free: list[str], sample: Sample) -> Guess:
    """`free` holds the columns that have no role and are no row ids."""
    sample.read(free)
    two_valued = [name for name in free if len(set(sample[name])) == 2]
    # Those that are written as labels usually are come first, and of those the last, where labels usually stand.
    two_valued.sort(key=lambda name: (not naming.looks_like_label(sample[name]), -free.index(name)))
    if not source.named and free and free[0] in source.columns[:2] and naming.looks_like_label(sample.head[free[0]]):
        others = [name for name in two_valued if name != free[0] and naming.looks_like_label(sample[name])]
        doubt = (
            f"{source.name} has no header, so {free[0]} is taken as the label, though {listing(others, 4)} could be "
            f"one too. Pass --label {free[0]} to confirm it, or name the other with --label."
        )
        return Guess(Column(free[0], "label"), "first column, two values", doubt if others else "")
    described = [f"{name} ({' or '.join(repr(cell[:20]) for cell in sorted({*sample[name]}))})" for name in two_valued]
    candidates = f"These have two values: {listing(described, 8)}." if two_valued else "No column has just two values."
    raise PipelineError(
        f"{source.name} has no label column among {listing(source.columns, 6)}. Name it with --label COL. {candidates} "
        "Rows without labels, such as Kaggle's test.txt, are for predict."
    )


def with_meaning(guess: Guess, sample: Sample, options: PreprocessOptions, has_weight: bool) -> Guess:
    """The label with the form that --positive, --impressions or its own values give it."""
    label, reason, doubt = guess
    if options.impressions and (clashing := options.changed_flags("positive", "weight")):
        raise PipelineError(
            f"--impressions counts the label's clicks and weighs the rows. Leave out {listing(clashing)}."
        )
    if options.positive is not None:
        return _with_positive(guess, sample, options.positive)
    if options.impressions or (has_weight and not label.form and label.positive is None):
        values = Values(label.name, sample[label.name])
        fractions = values.share(lambda cell: 0 < naming.as_number(cell) < 1)
        if fractions > 0.01 and not values.share(lambda cell: naming.as_number(cell) > 1):
            return Guess(Column(label.name, "label", "rate"), f"{reason}; rates from 0 to 1", doubt)
    return Guess(Column(label.name, "label", "count"), reason, doubt) if options.impressions else guess


def restatements(label: Column, impressions: str, names: list[str], sample: Sample) -> list[str]:
    """Those of these numeric columns that rise and fall with the clicks or the click rate, as a report's CTR does."""

    def numbers(name: str) -> np.ndarray:
        return np.array([naming.as_number(cell.strip("$€£¥% ")) for cell in sample[name]])

    sample.read([label.name, impressions, *names])
    written, shown = numbers(label.name), numbers(impressions)
    if len(written) != len(shown):
        return []
    with np.errstate(all="ignore"):
        outcomes = written, written * shown if label.form == "rate" else written / shown
    return [name for name in names if any(_rank_correlation(numbers(name), one) > 0.98 for one in outcomes)]


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    known = np.isfinite(first) & np.isfinite(second) if len(first) == len(second) else np.zeros(0, bool)
    if known.sum() < 30:
        return 0.0
    ranks = [np.searchsorted(np.sort(values[known]), values[known]) for values in (first, second)]
    return abs(float(np.corrcoef(ranks)[0, 1])) if all(one.any() for one in ranks) else 0.0


def _with_positive(guess: Guess, sample: Sample, positive: str) -> Guess:
    if not is_valid_unicode(positive) or not positive.strip(", "):
        raise PipelineError(f"--positive {positive!r} is empty or is not valid Unicode. Type it again.")
    name = guess.column.name
    label, seen = Column(name, "label", positive=positive), Counter(sample[name])
    keys = {cell: key_of(cell) for cell in seen}
    # A value of the label may itself look like a threshold or hold a comma.
    if key_of(positive) not in keys.values():
        values = Values(name, sample[name])
        if THRESHOLD.fullmatch(positive) and (not values or values.mostly(is_number, 0.5)):
            return guess._replace(column=dataclasses.replace(label, form="threshold"))
        several = dataclasses.replace(label, form="values")
        wanted = {key_of(value) for value in (positive, *positive_values(several))} - {0}
        is_settled = wanted - {key_of(positive)} and wanted - {key_of(positive)} <= {*keys.values()}
        occurring = {*keys.values()} | (set() if is_settled else _occurring(sample, name, wanted - {*keys.values()}))
        label = label if key_of(positive) in occurring or "," not in positive else several
        if absent := [value for value in positive_values(label) if key_of(value) not in occurring or not value]:
            held = listing((repr(cell[:30]) for cell, _ in seen.most_common()), 8)
            problem = f"--positive names {listing(map(repr, absent))}, which never occurs in column {name}"
            if len(absent) == len(positive_values(label)) or "" in absent:
                raise PipelineError(f"{problem}. It holds {held}: name one or more of those.")
            guess = guess._replace(doubt=f"{problem}. It holds {held}.")
    clicks = positive_values(label)
    others = [cell for cell, _ in seen.most_common() if keys[cell] not in map(key_of, clicks)]
    if alike := [cell for cell in others if cell.lower() in map(str.lower, clicks)]:
        remedy = f"If it is a click, pass --positive '{positive},{alike[0]}'."
        guess = guess._replace(doubt=f"The label {alike[0]!r} counts as not clicked. {remedy}")
    return Guess(label, f"{guess.reason}; no click: {listing((repr(cell[:20]) for cell in others), 4)}", guess.doubt)


def _occurring(sample: Sample, name: str, wanted: set[int]) -> set[int]:
    """Those of some keys that the column holds anywhere, since clicks may be too rare for the sample."""
    found: set[int] = set()
    for source in sample.sources:
        request = FieldRequest([], [source.columns.index(name)], [], len(source.columns))
        for block in (block for piece in source.pieces(1 << 24) for block in source.cells(piece, request)):
            found |= {key for key in wanted if (block.keys[0] == np.uint64(key)).any()}
            if found == wanted:
                return found
    return found
