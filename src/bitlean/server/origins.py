"""Which web pages may call the server.

A browser sends a page's POST to any address, loopback too, and names the page in `Origin`. Other
clients send no such header.
"""

import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from bitlean.server.dialects import Refusal


def check_origin(headers: Mapping[str, str], allowed: Collection[str]) -> None:
    """Refuse a request that a page of another site has sent, unless its origin is allowed."""
    origin = headers.get("origin")
    if origin is None or origin in allowed or "*" in allowed or _is_own(origin, headers):
        return
    message = (
        "a web page of another site may not call this server: name the page's origin with "
        "--cors-allow-origin"
    )
    raise Refusal(403, message, code="origin_not_allowed")


def _is_own(origin: str, headers: Mapping[str, str]) -> bool:
    """Any site can point its name at this server, so only an address or localhost counts."""
    try:
        page = urlsplit(origin)
        if page.hostname != "localhost":
            ipaddress.ip_address(page.hostname or "")
    except ValueError:
        return False
    # A proxy may send another Host, and then only the browser knows.
    return page.netloc == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
