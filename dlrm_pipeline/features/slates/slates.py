"""--slate, when preprocessing and when later files are read."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from dlrm_pipeline.base import records
from dlrm_pipeline.base.files import write_json
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.encoding.encoder import Encoder, Enricher
from dlrm_pipeline.features.slates.layout import Slate, parse_slate
from dlrm_pipeline.features.slates.source import POSITION, SIZE, SLATE_ID, SlateSource
from dlrm_pipeline.options.preprocessing import PreprocessOptions, ReadOptions
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.cut.groups import group_column_by_name
from dlrm_pipeline.preprocessing.feature import PreprocessingFeature, Work
from dlrm_pipeline.preprocessing.roles.choice import Roles
from dlrm_pipeline.preprocessing.roles.sample import Sample
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.reading.inputs import Opener
from dlrm_pipeline.reading.source import Source
from dlrm_pipeline.storage.encoder_files import encoder_file

_FILE = "slate-0.json"
# A column with fewer distinct values than this share of the slates counts a user's visits, and names none.
_MIN_SHARE_OF_VISITS = 0.05


def _with_a_row_for_each_item(
    slate: Slate, labelled: bool, groups: list[list[Source]], is_unranked: bool = False
) -> list[list[Source]]:
    def wrapped(source: Source) -> Source:
        unlabelled = [name for name in slate.columns if name != slate.clicked]
        for names in (slate.columns, unlabelled):
            if not source.named and len(source.columns) == len(names):
                source.columns = list(names)
        has_slates = find_column(slate.shown, source.columns) is not None
        return SlateSource(source, slate, labelled, is_unranked) if has_slates else source

    return [list(map(wrapped, group)) for group in groups]


class SavedSlate(Enricher):
    name = "slate"

    def __init__(self, slate: Slate, learns_slots: bool) -> None:
        self.slate, self.learns_slots, separator = slate, learns_slots, slate.list_column(slate.shown).form
        self._marks = ("[", *("|,;^" if separator == "auto" else [separator]))

    @classmethod
    def saved(cls, encoder: Encoder, earlier: Mapping[str, Any]) -> Self:
        with encoder.files.reading(_FILE) as path:
            return cls(
                records.from_json(Slate, json.loads(path.read_bytes())), encoder.schema.role_of(POSITION) == "position"
            )

    def wrapper(self, labelled: bool) -> Opener:
        return lambda open_inputs, *arguments, **keywords: _with_a_row_for_each_item(
            self.slate, labelled, open_inputs(*arguments, **keywords), self.learns_slots and not labelled
        )

    def makes_several_rows(self, values_of: Callable[[str], list[Any]]) -> bool:
        def is_list(value: Any) -> bool:
            if isinstance(value, str):
                return any(mark in value.strip() for mark in self._marks)
            return hasattr(value, "__len__") and not isinstance(value, bytes | Mapping)

        return any(map(is_list, values_of(self.slate.shown)))


class SlatePreprocessing(PreprocessingFeature):
    def __init__(self, options: PreprocessOptions, earlier: Encoder | None, known: Sequence[Column]) -> None:
        super().__init__(options, earlier, known)
        self.slate: Slate | None = earlier.enrichers[SavedSlate.name].slate if earlier else None
        self._has_opened = False
        self.wrapper, self.named_columns = self._open, (options.slate or "").replace(":", ",").split(",")

    def _open(self, open_inputs: Opener, inputs: Any, options: ReadOptions, *arguments: Any, **keywords: Any) -> Any:
        groups = open_inputs(inputs, options, *arguments, **keywords)
        self.slate = self.slate or parse_slate(self.options.slate or "", groups[0][0])
        if not self._has_opened:
            self.group, self._has_opened = _group_column(groups[0][0]), True
        return _with_a_row_for_each_item(self.slate, True, groups)

    def take_flags(self, roles: Roles) -> None:
        """The other columns are judged a slate at a time. Repeated for each item, any number would look like an id."""
        assert self.slate
        sources = [source.unwrapped(SlateSource) for source in roles.sources]
        own = [name for field, name in enumerate(sources[0].inner.columns) if sources[0].is_own(field)]
        roles.sample.take_from(Sample([source.inner for source in sources]), own)
        roles.suggest(self.slate.shown, "categorical", "an item of --slate")
        roles.suggest(SLATE_ID, "ignore", "the slate's id")
        roles.suggest(POSITION, "ignore", "not known before the items are ranked")
        roles.suggest(SIZE, "ignore", f"--dense {SIZE} adds it, and requests must then have it")
        if self.slate.label:
            roles.suggest(self.slate.label, "ignore" if roles.having("label") else "label", "--slate")

    def build(self, chunks: list[Chunk], work: Work) -> list[Chunk]:
        write_json(encoder_file(work.out, _FILE), records.to_json(self.slate))
        return chunks


def _group_column(source: Source) -> str | None:
    """None where there is a visit's id. A visit holds whole slates, so it is left to be found as in any log."""
    if (name := group_column_by_name(source.columns)) is None:
        return SLATE_ID
    cells = source.sample_by_name()[name]
    if not all(cells) or len(set(cells)) < _MIN_SHARE_OF_VISITS * len(cells):
        return SLATE_ID
    return name if len(set(cells)) == len(cells) else None
