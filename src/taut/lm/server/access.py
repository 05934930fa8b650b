"""Decide who may use the server."""

import hmac
import ipaddress
import re
from urllib.parse import urlsplit

from starlette.requests import Request

from taut.lm.server.errors import ApiError

# Desktop apps and editors send such an Origin, which no site can have. Ollama accepts these schemes too.
_APP_PAGES = r"(app|tauri|vscode-webview|vscode-file)://[^/]*"
LOCAL_PAGES = rf"https?://(localhost|127(\.\d+){{3}}|\[::1\])(:\d+)?|{_APP_PAGES}"
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa")  # Nobody can register a name in these.


def _address(host: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host or "")
    except ValueError:
        return None


def is_loopback(host: str | None) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_private_name(host: str) -> bool:
    return "." not in host or host.endswith(_PRIVATE_DOMAINS)


def check_caller(request: Request, key: str | None, *, takes_any_host: bool = False) -> None:
    """With `takes_any_host`, a proxy may pass on a public host name, and so a rebound site can read the route too."""
    if key is None:
        return _check_page(request, takes_any_host)
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    if not any(hmac.compare_digest(own.strip().encode(), key.encode()) for own in given):
        message = "The API key is missing or wrong. Send it as the header Authorization: Bearer KEY."
        raise ApiError(message, status=401, code="invalid_api_key")


def _check_page(request: Request, takes_any_host: bool) -> None:
    """Refuse a request that another site's page may have sent, since any page can make a browser call any address.

    A site can also point its own name at this server, and then shares an origin with it (DNS rebinding). So the
    server's own page is known by an address, or by a name that no public site can have.
    """
    origin, authority = request.headers.get("origin"), request.headers.get("host", "")
    host, is_local = _host_of(f"//{authority}"), is_loopback((request.scope.get("server") or [None])[0])
    if origin is not None:
        is_own = origin.partition("://")[2] == authority and host
        if is_own and (_address(host) or (_is_private_name(host) and not is_local)):
            return
        if is_loopback(_host_of(origin)) or re.fullmatch(_APP_PAGES, origin):
            return
        message = f"A page from {origin!r:.80} may not use a server that has no API key. Set --api-key."
        raise ApiError(message, status=403)
    # A browser leaves Origin out only when a page reads from its own origin.
    if (
        request.method in ("GET", "HEAD")
        and is_local
        and not (takes_any_host or _address(host) or _is_private_name(host))
    ):
        message = (
            f"A server on loopback that has no API key may not be read as {host!r:.80}. Set --api-key, or have your "
            "proxy send the Host localhost."
        )
        raise ApiError(message, status=403)
