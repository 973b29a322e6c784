"""The ASGI application: what every route does before and after its handler."""

import asyncio
import hashlib
import hmac
import json
import logging
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import orjson
from starlette import routing
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bitlean.errors import UserError
from bitlean.server import (
    anthropic,
    chat_completions,
    completions,
    ollama,
    openai,
    page,
    rerank,
    responses,
    spans,
    tei,
)
from bitlean.server.bodies import parsed
from bitlean.server.call import Call, Route, Server
from bitlean.server.dialects import OLLAMA, OPENAI, TEI, Refusal
from bitlean.server.openapi import document
from bitlean.server.origins import check_origin
from bitlean.server.settings import BODIES_AT_ONCE, BODY_SECONDS

_PROTOCOLS = openai, completions, chat_completions, responses, anthropic, ollama, rerank, tei, spans
ROUTES = [route for module in (*_PROTOCOLS, page) for route in module.ROUTES]

log = logging.getLogger("bitlean.server")


def _dumped(content: Any) -> bytes:
    try:
        return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # a call's arguments may have a number past 64 bits
        return json.dumps(content).encode()


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_dumped(content), status, headers, "application/json")


def _has_key(headers: Headers, key: str) -> bool:
    """Digests, so that not even the key's length shows in the time."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    digests = (hashlib.sha256(one.strip().encode("latin-1")).digest() for one in given)
    return any([hmac.compare_digest(one, hashlib.sha256(key.encode()).digest()) for one in digests])


def _as_refusal(error: Exception) -> Refusal:
    """Any other error is logged, and becomes a 500."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError):  # such as a grammar that has grown too complex
        return Refusal(422, str(error))
    # Without its message, which may quote a user's text.
    places = *traceback.format_tb(error.__traceback__), *getattr(error, "__notes__", ())
    log.error("".join([*places, type(error).__name__]))
    return Refusal(500, f"the server failed with {type(error).__name__}: see its log")


class Endpoint:
    """The ASGI application of one route."""

    def __init__(self, server: Server, route: Route) -> None:
        self._server, self._route = server, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        server, route, headers = self._server, self._route, Headers(scope=scope)
        call = Call(server, scope["path_params"])
        if route.body:
            server.metrics.count.inc()
        try:
            self._admit(headers)
            if route.body:
                return await self._compute(call, headers, scope, receive, send)
            reply = await route.handler(call, None)
            response = reply if isinstance(reply, Response) else _json(reply)
        except Exception as error:
            refusal = _as_refusal(error)
            status = 400 if route.dialect.bad_request(refusal) else refusal.status
            server.metrics.failure.labels(status).inc()
            advice = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
            response = _json(route.dialect.error(refusal), status, advice.get(status))
        await response(scope, receive, send)

    def _admit(self, headers: Headers) -> None:
        """Whoever has the key is no stranger, from whichever page."""
        settings = self._server.settings
        if settings.api_key and _has_key(headers, settings.api_key):
            return
        check_origin(headers, settings.cors_allow_origin)
        if settings.api_key and self._route.needs_key:
            message = "the key is missing or wrong: send it as Authorization: Bearer KEY"
            raise Refusal(401, message, code="invalid_api_key")

    async def _compute(
        self, call: Call, headers: Headers, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Answer a request that has a body, or drop it once its client has gone."""
        server, route, task = self._server, self._route, asyncio.current_task()
        assert route.body and task
        if server.requests >= (most := server.settings.max_concurrent_requests):
            raise Refusal(429, f"{most:,} requests are under way, the limit: try again shortly")
        server.requests += 1
        watcher = None

        def cancel(_: object) -> None:
            if watcher:
                task.cancel()

        try:
            await self._receive_body(call, headers, receive)
            # After the body, the only message is that the client has gone.
            (watcher := asyncio.ensure_future(receive())).add_done_callback(cancel)
            reply = await route.handler(call, parsed(route.body, call.data))
            if isinstance(reply, AsyncGenerator):
                await self._stream(reply, send)
            else:
                await _json(reply, 200, _costs(call))(scope, receive, send)
            server.metrics.answered(call.tokens, call.seconds)
        except asyncio.CancelledError:
            if not (watcher and watcher.done()):
                raise
            task.uncancel()
            server.metrics.failure.labels("gone").inc()
        finally:
            server.requests, server.bytes = server.requests - 1, server.bytes - call.size
            if watcher:
                watcher.cancel()
                watcher = None

    async def _receive_body(self, call: Call, headers: Headers, receive: Receive) -> None:
        """Put it in `call.data`, within the limits of size and time."""
        server, most, parts = self._server, self._server.settings.payload_limit, []
        announced, has_more = int(headers.get("content-length", 0)), True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while has_more and max(announced, call.size) <= most:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise Refusal(400, "the body is incomplete")
                    parts.append(part := message.get("body", b""))
                    call.size, server.bytes = call.size + len(part), server.bytes + len(part)
                    if server.bytes > BODIES_AT_ONCE * max(most, 2**22):
                        raise Refusal(429, "too much text is under way: try again shortly")
                    has_more = message.get("more_body", False)
        except TimeoutError:
            raise Refusal(408, f"the body took over {BODY_SECONDS} seconds to arrive") from None
        if max(announced, call.size) > most:
            raise Refusal(413, f"the body has over {most:,} bytes, the limit: send fewer inputs")
        call.data = b"".join(parts)

    async def _stream(self, events: AsyncGenerator[Any, None], send: Send) -> None:
        """The status has gone by the first event, so an error is an event too."""
        dialect = self._route.dialect

        async def write(event: dict[str, Any]) -> None:
            fields = {b"type": event.get("type", "").encode(), b"data": _dumped(event)}
            await send(
                {"type": "http.response.body", "body": dialect.frame % fields, "more_body": True}
            )

        headers = {"content-type": dialect.stream_type, "cache-control": "no-cache"}
        headers["x-accel-buffering"] = "no"  # or nginx would hold the events back
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        try:
            async with aclosing(events):
                async for event in events:
                    await write(event)
        except Exception as error:
            await write(dialect.error(_as_refusal(error)))
        await send({"type": "http.response.body", "body": dialect.ending})


def _costs(call: Call) -> dict[str, str]:
    """TEI's headers for a request's times and tokens."""
    call.seconds["total"] = time.perf_counter() - call.began
    headers = {f"x-{stage}-time": str(int(1000 * spent)) for stage, spent in call.seconds.items()}
    return headers | {
        "x-compute-tokens": str(call.tokens),
        "x-truncated": str(call.has_cut).lower(),
    }


def application(server: Server) -> Starlette:
    described = document(ROUTES)

    async def openapi(call: Call, _: None) -> Any:
        return described

    async def no_route(request: Any, error: Any) -> Response:
        refusal = Refusal(error.status_code, f"{error.detail}: GET /openapi.json lists the routes")
        dialect = {"v1": OPENAI, "api": OLLAMA}.get(request.scope["path"][1:].split("/")[0], TEI)
        return _json(dialect.error(refusal), error.status_code, error.headers)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        server.worker.start()
        yield
        server.worker.stop()
        server.readers.shutdown()

    routes = [
        routing.Route(path, Endpoint(server, route), methods=[route.method])
        for route in [*ROUTES, Route("GET", ("/openapi.json",), openapi, None, TEI, False)]
        for path in route.paths
    ]
    middleware = []
    if origins := server.settings.cors_allow_origin:
        middleware.append(
            Middleware(
                CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
            )
        )
    handlers = dict.fromkeys((404, 405), no_route)
    return Starlette(False, routes, middleware, handlers, lifespan=lifespan)
