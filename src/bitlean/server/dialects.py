"""Refusals and streams, in the shape that each kind of client reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

CONTEXT_EXCEEDED = "context_length_exceeded"

_TEI_TYPES = {400: "Empty", 424: "Backend", 429: "Overloaded", 500: "Backend"}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {403: "permission_error", 404: "not_found_error"}
_ANTHROPIC_TYPES |= {413: "request_too_large", 500: "api_error"}


class Refusal(Exception):
    """The answer to a request that is not served; `param` and `code` are OpenAI's."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


class Dialect(NamedTuple):
    """How one kind of client reads a refusal, and a stream."""

    error: Callable[[Refusal], dict[str, Any]]
    bad_request: Callable[[Refusal], bool] = lambda _: False  # whether it knows it only as a 400
    frame: bytes = b"data: %(data)s\n\n"  # of an event
    ending: bytes = b""
    stream_type: str = "text/event-stream"


def _as_openai(error: Refusal) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    message = error.message
    if _overflows(error):  # LangChain looks for it in the message
        message += f" ({CONTEXT_EXCEEDED})"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def _as_anthropic(error: Refusal) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    # Its clients shorten a chat when they see these words.
    message = f"prompt is too long: {error.message}" if _overflows(error) else error.message
    return {"type": "error", "error": {"type": kind, "message": message}}


def _as_tei(error: Refusal) -> dict[str, Any]:
    kind = (
        "Validation" if error.code == "invalid_json" else _TEI_TYPES.get(error.status, "Validation")
    )
    return {"error": error.message, "error_type": kind}


def _overflows(error: Refusal) -> bool:
    return error.code == CONTEXT_EXCEEDED


def _is_invalid(error: Refusal) -> bool:
    return error.status == 422


_NAMED_EVENT = b"event: %(type)s\ndata: %(data)s\n\n"
OPENAI = Dialect(_as_openai, _overflows, ending=b"data: [DONE]\n\n")
RESPONSES = Dialect(lambda error: {"type": "error"} | _as_openai(error), _overflows, _NAMED_EVENT)
ANTHROPIC = Dialect(_as_anthropic, _is_invalid, _NAMED_EVENT)
OLLAMA = Dialect(
    lambda error: {"error": error.message}, _is_invalid, b"%(data)s\n", b"", "application/x-ndjson"
)
TEI = Dialect(_as_tei)
COHERE = Dialect(lambda error: dict.fromkeys(("message", "detail"), error.message))  # and Jina
