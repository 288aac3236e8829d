"""`recommend`: the best items for each of some users."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.features.retrieval.reranking import Reranker, has_table
from dlrm_pipeline.features.retrieval.run import RetrievalRun, open_retrieval_run
from dlrm_pipeline.features.retrieval.users import as_input, read_users
from dlrm_pipeline.model.devices import using_threads
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import USUAL_CANDIDATES, RecommendOptions
from dlrm_pipeline.storage.score_files import check_output, write_scores

_MIN_USERS_TO_DOUBT = 20


@with_options(RecommendOptions)
def recommend(run: Any, users: Any, out: files.PathLike | None = None, *, rerank: Any = None, **keywords: Any) -> Any:
    """Find the best items of the whole catalogue for each user.

    Args:
        run: A run on a log of positives, or its folder.
        users: A list of ids, or a file or DataFrame with their column. If that has the log's time column too, each
            user gets what they would have got just before their time.
        out: A .csv or .parquet file to write.
        rerank: A click model, or its folder, which chooses among the candidates and gives the scores.

    Returns:
        A DataFrame of the user, the `rank` from 1, the item and the `score`. With `out`, the path of the file.

    Example:
        >>> roles = {"implicit": "ad_id", "per": "user_id", "ignore": "clicked"}
        >>> data = dp.preprocess("clicks.csv", "data/shop", **roles, quiet=True)
        >>> run = dp.train(data, "runs/shop", max_steps=20, quiet=True)
        >>> list(dp.recommend(run, [7, 9], k=3))
        ['user_id', 'rank', 'ad_id', 'score']
    """
    options = RecommendOptions.parse(keywords)
    if options.candidates and (rerank is None or options.candidates < options.k):
        raise PipelineError("--candidates is how many items --rerank chooses from, so it needs that, and at least --k.")
    run = open_retrieval_run(run, options.gpu)
    joins = [spec for spec in options.join if rerank is None or has_table(run.encoder, spec.key)]
    run = run.with_joins(joins) if joins else run
    history = run.encoder.schema.having("history")[0]
    names, counts, users = _column_names(history.per, history.item), Counter[str](), as_input(users, history.per)
    console = Console(options.quiet or out is None)
    tables = _tables(run, users, rerank, options, counts, console)
    if out is None:
        found = pa.concat_tables(list(tables) or [pa.table([[]] * 4, names)], promote_options="permissive")
        return found.to_pandas()
    out = files.as_path(out, "--out")
    check_output(out, [users, *options.tables], "recommend", options.overwrite)
    write_scores(tables, out, names[:-1], names[-1:], "recommend", options.allow_formulas)
    new = f" {counts['new']:,} of them have no history, and get popular items." if counts["new"] else ""
    past = f" Each is as of its {history.time}." if counts["timed"] else ""
    console.say(f"Wrote {counts['items']:,} recommendations for {counts['users']:,} users to {out}.{past}{new}")
    return out


def _column_names(user: str, item: str) -> list[str]:
    rank, score = (f"predicted_{name}" if name in (user, item) else name for name in ("rank", "score"))
    return [user, rank, item, score]


def _tables(
    run: RetrievalRun, given: Any, rerank: Any, options: RecommendOptions, counts: Counter[str], console: Console
) -> Iterator[Any]:
    recommender, catalogue, k = run.recommender, run.recommender.catalogue, options.k
    reranker = None if rerank is None else Reranker(rerank, catalogue, options.gpu, options.join)
    wanted = options.candidates or max(USUAL_CANDIDATES, k) if reranker else k
    names = _column_names(catalogue.history.per, catalogue.column)
    with console.progress("recommend", None, "users") as progress, using_threads(run.threads):
        for users in read_users(given, run.encoder, options, reranker.columns if reranker else ()):
            pasts = catalogue.pasts(users.keys, users.seconds)
            scores, items = recommender.best(pasts, wanted, options.include_seen)
            if reranker:
                scores, items = reranker.reorder(users, pasts, scores, items)
            rows, places = np.nonzero(scores[:, :k] > -np.inf)
            ids = users.columns[catalogue.history.per].take(rows)
            yield pa.table([ids, places + 1, catalogue.values.take(items[rows, places]), scores[rows, places]], names)
            new, timed = np.count_nonzero(pasts.histories[:, -1] == 0), np.isfinite(users.seconds).sum()
            counts.update(users=len(users.keys), items=len(rows), new=int(new), timed=int(timed))
            progress.advance(len(users.keys))
    if counts["new"] == counts["users"] >= _MIN_USERS_TO_DOUBT:
        warn(f"None of these users has a history. Check that their {names[0]} is written as in the log.")
