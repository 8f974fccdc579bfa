"""Keeping web pages out. Any page can send requests to this machine, but its browser says who sent them."""

import ipaddress

from starlette.requests import Request

from pydflash.server.errors import ApiError
from pydflash.server.settings import Settings

# No web site can own these names.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


def check_origin(request: Request, settings: Settings) -> None:
    """Refuses a request from a page that is neither the server's own nor named by --cors-origins."""
    allowed = [origin.lower() for origin in settings.cors_origins]
    if "*" in allowed:
        return
    headers = request.headers
    host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    address = _address(name)

    # A site can point its own name at this machine (DNS rebinding). The browser then takes the site's pages
    # for the server's own, but they send the site's name as the Host, and they know no key.
    trusted = (
        bool(settings.api_keys)
        or name in ("", *_LOCAL_NAMES, *map(str.lower, settings.hosts))
        or any(page.endswith(f"://{host}") for page in allowed)
        or (address is not None and (address.is_loopback or address.is_unspecified))
    )
    if not trusted and is_loopback((request.scope.get("server") or ("",))[0]):
        raise ApiError(
            403, f"this server does not answer to the name {host}; set --api-key, or see --cors-origins"
        )

    if origin:
        same_host = origin in (f"http://{host}", f"https://{host}")
        own = same_host and (trusted or address is not None or "localhost" in allowed)
        if not own and origin not in allowed:
            raise ApiError(403, f"pages from {origin} may not call this server; see --cors-origins")
    elif headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        follows_a_link = request.method == "GET" and headers.get("sec-fetch-mode") == "navigate"
        if not follows_a_link:
            raise ApiError(403, "pages of other sites may not call this server; see --cors-origins")


def is_loopback(text: str) -> bool:
    address = _address(text)
    return address is not None and address.is_loopback


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text.removeprefix("::ffff:"))
    except ValueError:
        return None
