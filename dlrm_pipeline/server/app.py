"""The routes, the bearer token, and the limits on what a worker takes in."""

import asyncio
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from dlrm_pipeline.options.scoring import ServeOptions
from dlrm_pipeline.server.protocol import MAX_NESTING, RequestError
from dlrm_pipeline.server.service import Service

_BODY_SECONDS = 10
_CLIENT_LEFT = 499  # nginx's status for this. It shows only in the metrics.


def build_app(service: Service, name: str, options: ServeOptions, token: str | None) -> Starlette:
    routes = _Routes(service, name, options, token)
    return Starlette(
        routes=[
            Route("/v1/models/{name}:predict", routes.predict, methods=["POST"]),
            Route("/v1/models/{name}", routes.model),
            Route("/v1/models", routes.models),
            Route("/metrics", routes.metrics),
            Route("/", routes.alive),
        ],
        exception_handlers={RequestError: _refused, HTTPException: _no_route, Exception: _failed},
    )


class _Routes:
    def __init__(self, service: Service, name: str, options: ServeOptions, token: str | None) -> None:
        self.service, self.name, self.options, self.token = service, name, options, token
        # Scoring has a thread of its own, so that probes and refusals are answered while it is busy.
        self._scoring = ThreadPoolExecutor(1, "scoring")
        self._queued = self._arriving_bytes = 0

    async def alive(self, request: Request) -> Response:
        """Needs no token, so that a probe can use it. A worker answers only once its model is warm."""
        return _json({"status": "alive"})

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        return _json({"models": [self.name]})

    async def model(self, request: Request) -> Response:
        self._authorize(request)
        limits = {"rows": self.options.max_rows, "body_bytes": self.options.max_body_bytes, "nesting": MAX_NESTING}
        state = {"limits": limits, "new_model_refused": self.service.refusal}
        return _json({"name": self.name, "ready": True} | self.service.model.describe() | state)

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        return Response(self.service.metrics.exposition(*self.service.model.labels), media_type=CONTENT_TYPE_LATEST)

    async def predict(self, request: Request) -> Response:
        started, status = time.perf_counter(), 500
        try:
            self._authorize(request)
            content, version = await self._score(await self._read_body(request))
            status = 200
            return Response(content, headers={"X-Model-Version": version}, media_type="application/json")
        except RequestError as error:
            status = error.status
            raise
        finally:
            self.service.metrics.count_request(status, time.perf_counter() - started)

    def _authorize(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self.token.encode()):
                message = "Send the server's token in the header 'Authorization: Bearer TOKEN'."
                raise RequestError(401, message, {"WWW-Authenticate": "Bearer"})
        if (name := request.path_params.get("name", self.name)) == f"{self.name}:predict":
            raise RequestError(405, "Use POST, with the instances as the body.", {"Allow": "POST"})
        if name != self.name:
            raise RequestError(404, f"There is no model {name[:100]!r}. This server has {self.name!r}.")

    async def _read_body(self, request: Request) -> bytes:
        """A slow sender takes no place in the queue, but its bytes count towards a limit of their own."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise RequestError(415, "The body is compressed. Send plain JSON.")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    self._arriving_bytes += len(part)
                    self._check_size(len(body))
                    if self._arriving_bytes > self.options.max_queue * self.options.max_body_bytes:
                        raise _overloaded()
        except TimeoutError:
            message = f"The body did not arrive within {_BODY_SECONDS} s."
            raise RequestError(408, message, {"Connection": "close"}) from None
        except ClientDisconnect:
            raise RequestError(_CLIENT_LEFT, "The client left.") from None
        finally:
            self._arriving_bytes -= len(body)
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self.options.max_body_bytes:
            raise RequestError(
                413, f"The body is over --max-body-bytes {self.options.max_body_bytes}. Send it in parts."
            )

    async def _score(self, body: bytes) -> tuple[bytes, str]:
        if self._queued >= self.options.max_queue:
            raise _overloaded()
        self._queued += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._scoring, self.service.predict, body)
        finally:
            self._queued -= 1


def _overloaded() -> RequestError:
    return RequestError(503, "The server is overloaded. Try again, or give it more --workers.", {"Retry-After": "1"})


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    """Escaped to ASCII: a message may quote a lone surrogate from the request, which UTF-8 cannot hold."""
    return Response(json.dumps(content), status, headers, "application/json")


async def _refused(request: Request, error: Any) -> Response:
    return _json({"error": str(error)}, error.status, error.headers)


async def _no_route(request: Request, error: Any) -> Response:
    routes = "POST /v1/models/NAME:predict, and GET /v1/models/NAME, /v1/models, /metrics and /"
    return _json({"error": f"{error.detail}. The routes are {routes}."}, error.status_code, error.headers)


async def _failed(request: Request, error: Exception) -> Response:
    return _json({"error": "The server failed on this request. Its log has the details."}, 500)
