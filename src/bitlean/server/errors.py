"""Refusals, in the shape that each kind of client reads."""

from typing import Any

CONTEXT_EXCEEDED = "context_length_exceeded"

_TEI_TYPES = {400: "Empty", 424: "Backend", 429: "Overloaded", 500: "Backend"}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(Exception):
    """The answer to a request that is not served; `param` and `code` are OpenAI's."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


def as_openai(error: Refusal) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    message = error.message
    if error.code == CONTEXT_EXCEEDED:  # LangChain looks for it in the message
        message += f" ({CONTEXT_EXCEEDED})"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def as_tei(error: Refusal) -> dict[str, Any]:
    kind = (
        "Validation" if error.code == "invalid_json" else _TEI_TYPES.get(error.status, "Validation")
    )
    return {"error": error.message, "error_type": kind}


def as_cohere(error: Refusal) -> dict[str, Any]:
    return {"message": error.message, "detail": error.message}  # the second is Jina's
