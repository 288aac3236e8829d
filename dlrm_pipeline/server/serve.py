"""`serve`: a run or an export behind HTTP."""

import ipaddress
import os
import re
import socket
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.files import as_path
from dlrm_pipeline.base.process import noting_signals
from dlrm_pipeline.errors import PipelineError, import_extra, warn
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import TOKEN_VARIABLE, ServeOptions
from dlrm_pipeline.server.service import ModelSource

_WAITING_CONNECTIONS = 2048


@with_options(ServeOptions)
def serve(run: Any, **keywords: Any) -> None:
    """Answer KServe's V1 protocol with `run`, a run or an export, until SIGTERM or Ctrl-C.

    Example:
        >>> dp.serve("runs/first", name="ctr", port=8080)  # doctest: +SKIP
    """
    options = ServeOptions.parse(keywords)
    for module in ("starlette", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    from dlrm_pipeline.server.workers import Worker, supervise

    # Links are not resolved, so that --watch sees one that is pointed at another folder.
    path = Path(os.path.abspath(as_path(run.current_path() if hasattr(run, "current_path") else run, "The model")))
    name, token = _model_name(path, options), _token()
    with (
        _listen(options.host, options.port) as listener,
        tempfile.TemporaryDirectory(prefix="dlrm-pipeline-", ignore_cleanup_errors=True) as metrics_folder,
        noting_signals(signals := list[int]()),  # uvicorn raises them again after it has drained, and they end here.
    ):
        should_stop = partial(bool, signals)
        address, port = listener.getsockname()[:2]
        if token is None and not ipaddress.ip_address(address).is_loopback:
            warn(f"Anyone who can reach {address} can use the model. Set {TOKEN_VARIABLE} to require a token.")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1/models/{quote(name)}:predict"

        def announce(version: str) -> None:
            Console(options.quiet).say(f"Serving version {version} of {path} at {url}")

        worker = Worker(ModelSource(path, options.join), name, options, token, listener, Path(metrics_folder))
        if options.workers == 1:
            worker.run(announce, should_stop)
        else:
            supervise(worker, announce, should_stop)


def _model_name(path: Path, options: ServeOptions) -> str:
    name = path.name if options.name is None else options.name
    if not name.strip(".") or "/" in name or not name.isprintable():
        raise PipelineError(f"{name!r} cannot be a part of a URL. Give the model another name with --name.")
    return name


def _token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise PipelineError(
            f"{TOKEN_VARIABLE} is empty, or has spaces or letters outside ASCII. Correct it, or unset it to serve "
            "without a token."
        )
    return token


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise PipelineError("--host is empty. Give an address: 0.0.0.0 stands for every interface.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_WAITING_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise PipelineError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
