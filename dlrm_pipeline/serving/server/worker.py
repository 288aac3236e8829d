"""One process of the server: its model, its background threads and uvicorn."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.server import ServeOptions
from dlrm_pipeline.serving.server.app import build_app
from dlrm_pipeline.serving.server.metrics import Metrics, served_versions
from dlrm_pipeline.serving.server.served_model import ModelSource
from dlrm_pipeline.serving.server.service import Service
from dlrm_pipeline.serving.server.watcher import Watcher

# On SIGTERM, open connections are first asked to close, and requests under way then get this long. Together that is
# under the 30 s that Kubernetes allows by default.
_CLOSING_SECONDS, _DRAIN_SECONDS = 1, 25
_IDLE_CONNECTION_SECONDS = 75  # Longer than the usual load balancer's 60, so that it is the balancer that closes.


@dataclass(frozen=True)
class Worker:
    source: ModelSource
    name: str
    options: ServeOptions
    token: str | None
    listener: socket.socket
    metrics_folder: Path

    def run(self, on_ready: Callable[[str], None], should_stop: Callable[[], bool]) -> None:
        """Serve until SIGTERM, Ctrl-C or `should_stop`. `on_ready` gets the first model's version."""
        state, stop = self.source.state(), threading.Event()
        service = Service(self.source.load(), Metrics(self.metrics_folder), self.options.max_rows)
        if (others := served_versions(self.metrics_folder)) and service.model.version not in others:
            raise PipelineError(f"{self.source.path} now holds another model than the other workers serve.")
        service.metrics.save(service.model.version)
        config = uvicorn.Config(
            build_app(service, self.name, self.options, self.token),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_lame_duck=_CLOSING_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        server = uvicorn.Server(config)

        def each_second() -> None:
            while not stop.wait(1):
                service.metrics.save(service.model.version)
                if should_stop():
                    server.should_exit = True

        threads = [threading.Thread(target=each_second)]
        if self.options.watch:
            watcher = Watcher(self.source, state, service, Console(self.options.quiet))
            threads.append(threading.Thread(target=watcher.run, args=(stop,)))
        on_ready(service.model.version)
        for thread in threads:
            thread.start()
        try:
            server.run([self.listener])
        finally:
            stop.set()
            for thread in threads:
                thread.join()
