"""Options of `serve`."""

from dataclasses import dataclass

from dlrm_pipeline.options.base import Options, option
from dlrm_pipeline.options.joins import JoinSpec, parse_joins

TOKEN_VARIABLE = "DLRM_PIPELINE_TOKEN"


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    host: str = option(
        "127.0.0.1", f"the address to listen on; set {TOKEN_VARIABLE} to require a bearer token", metavar="ADDRESS"
    )
    port: int = option(8080, "the port to listen on, or 0 for any free one", least=0, most=65_535)
    name: str | None = option(None, "the model's name in URLs (default: the folder's)", metavar="NAME")
    watch: bool = option(False, "when the folder gets a new model, check it and swap it in")
    join: tuple[JoinSpec, ...] = option(
        (),
        "replace a side table that the model holds; --watch also watches this file",
        metavar="FILE:KEY",
        repeatable=True,
        parse=parse_joins,
    )
    workers: int = option(1, "processes that score; each uses one core", "resources", least=1, most=1024)
    max_rows: int = option(10_000, "the most instances in one request", "resources", least=1)
    max_body_bytes: int = option(8 << 20, "the largest request", "resources", least=1)
    max_queue: int = option(64, "requests that one worker may hold; further ones get 503", "resources", least=1)
