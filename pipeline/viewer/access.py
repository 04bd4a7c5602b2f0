"""Decides who may read the viewer, and tells browsers to run nothing but its own files."""

import ipaddress
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from pipeline.runtime.http_server import error_response, require_key

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


async def guard(
    request: Request, handle: Callable[[Request], Awaitable[Response]], *, key: str | None
) -> Response:
    """Answer a request, or refuse it."""
    try:
        _authorize(request, key)
        response = await handle(request)
    except HTTPException as refusal:
        response = error_response(refusal)
    response.headers.update(_HEADERS)
    return response


def _authorize(request: Request, key: str | None) -> None:
    """Refuse other sites, and require the key for data. The page's own files hold none."""
    is_data = request.scope["path"].startswith("/api/")  # `url` is built from the Host header
    is_link = request.headers.get("sec-fetch-dest") == "document" and not is_data
    if not key and not _is_loopback(request.url.hostname or ""):
        # Another site can point a name of its own at 127.0.0.1.
        raise HTTPException(403, "without --api-key, open the page at localhost or 127.0.0.1")
    if _is_from_another_site(request) and not is_link:
        raise HTTPException(403, "other sites may not read this page")
    if key and is_data:
        require_key(request, key)


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_from_another_site(request: Request) -> bool:
    """Browsers send `Origin` with a GET only to another origin, and the other header only to secure ones."""
    site = request.headers.get("sec-fetch-site")
    if site:
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
