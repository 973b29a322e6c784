"""The ASGI application: what every route does before and after its handler."""

import asyncio
import hashlib
import hmac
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

from bitlean.server import completions, openai, rerank, tei
from bitlean.server.bodies import parsed
from bitlean.server.call import Call, Route, Server
from bitlean.server.errors import CONTEXT_EXCEEDED, Refusal, as_openai, as_tei
from bitlean.server.openapi import document
from bitlean.server.origins import check_origin
from bitlean.server.settings import BODIES_AT_ONCE, BODY_SECONDS

ROUTES = [*openai.ROUTES, *completions.ROUTES, *rerank.ROUTES, *tei.ROUTES]

log = logging.getLogger("bitlean.server")


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    data = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(data, status, headers, "application/json")


def _is_key(given: str, key: str) -> bool:
    """Digests, so that not even the key's length shows in the time."""
    scheme, _, token = given.partition(" ")
    digests = (
        hashlib.sha256(data).digest() for data in (token.strip().encode("latin-1"), key.encode())
    )
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"


def _as_refusal(error: Exception) -> Refusal:
    """Any other error is logged, and becomes a 500."""
    if isinstance(error, Refusal):
        return error
    # Without its message, which may quote a user's text.
    log.error(f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}")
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
            status = refusal.status
            # OpenAI's clients know an overflow only as a 400, and TEI's as a 422.
            if route.dialect is as_openai and refusal.code == CONTEXT_EXCEEDED:
                status = 400
            server.metrics.failure.labels(status).inc()
            advice = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
            response = _json(route.dialect(refusal), status, advice.get(status))
        await response(scope, receive, send)

    def _admit(self, headers: Headers) -> None:
        """Whoever has the key is no stranger, from whichever page."""
        settings = self._server.settings
        if settings.api_key and _is_key(headers.get("authorization", ""), settings.api_key):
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
        """Send server-sent events. The status has gone by then, so an error is an event too."""

        async def write(data: bytes, has_more: bool = True) -> None:
            body = b"data: %s\n\n" % data
            await send({"type": "http.response.body", "body": body, "more_body": has_more})

        headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
        headers["x-accel-buffering"] = "no"  # or nginx would hold the events back
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        try:
            async with aclosing(events):
                async for event in events:
                    await write(orjson.dumps(event))
        except Exception as error:
            await write(orjson.dumps(as_openai(_as_refusal(error))))
        await write(b"[DONE]", has_more=False)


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
        dialect = as_openai if request.scope["path"].startswith("/v1/") else as_tei
        return _json(dialect(refusal), error.status_code, error.headers)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        server.worker.start()
        yield
        server.worker.stop()
        server.readers.shutdown()

    routes = [
        routing.Route(path, Endpoint(server, route), methods=[route.method])
        for route in [*ROUTES, Route("GET", ("/openapi.json",), openapi, None, as_tei, False)]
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
