"""The page for trying what is served. It has nothing secret, so it needs no key."""

from functools import cache
from importlib.resources import files

from starlette.responses import Response

from bitlean.server.call import Call, Route
from bitlean.server.dialects import TEI, Refusal

_FILES = {
    "index.html": "text/html",
    "page.css": "text/css",
    **dict.fromkeys(("page.js", "api.js", "chat.js", "encoders.js"), "text/javascript"),
}
_HEADERS = {
    # The browser then loads nothing from another host, and runs no script that a text may spell.
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@cache
def _content(name: str) -> bytes:
    return files("bitlean.server").joinpath("static", name).read_bytes()


async def page(call: Call, _: None) -> Response:
    """A web page for trying the models, or one of its files."""
    if (name := call.path_params.get("file", "index.html")) not in _FILES:
        raise Refusal(404, "the page has no such file")
    return Response(_content(name), headers=_HEADERS, media_type=_FILES[name])


ROUTES = [Route("GET", ("/", "/static/{file}"), page, None, TEI, needs_key=False)]
