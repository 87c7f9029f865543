"""Who may call the gateway, and with how much: for HTTP and WebSockets alike."""

import hmac
import ipaddress
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_omni.gateway.errors import ApiError

_KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot set a WebSocket's headers


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # besides the gateway's own; "*" is any
    max_body_bytes: int = 64 * 2**20
    loopback: bool = True  # whether only this machine can connect


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._hosts = {urlsplit(origin).hostname for origin in access.origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope, Headers(scope=scope)):
            return await refusal.response(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > self._access.max_body_bytes:
                raise self._too_large()
            return message

        return await self._app(scope, receive_within_limit, send)

    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        access, host, origin = self._access, headers.get("host", ""), headers.get("origin")
        any_origin = "*" in access.origins
        # A page whose name is made to point at 127.0.0.1 (DNS rebinding) would count as the gateway's own.
        if access.loopback and not access.key and not any_origin and not self._is_own_name(host):
            return ApiError(403, f"the host {host[:80]!r} needs TRITON_OMNI_API_KEY, or --allow-origin")
        # Browsers send forms and open WebSockets across origins without asking, so CORS is not enough.
        own = (f"http://{host}", f"https://{host}")
        if origin is not None and not any_origin and origin not in (*own, *access.origins):
            return ApiError(403, f"the origin {origin[:80]!r} is not allowed; see --allow-origin")
        if access.key and scope["path"].startswith("/v1") and not _has_key(scope, headers, access.key):
            return ApiError(401, "the API key is missing or wrong; send `Authorization: Bearer KEY`")
        if int(headers.get("content-length", 0)) > access.max_body_bytes:
            return self._too_large()
        return None

    def _is_own_name(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or "localhost"
            return (
                name in self._hosts
                or name.rpartition(".")[2] == "localhost"
                or bool(ipaddress.ip_address(name))
            )
        return False

    def _too_large(self) -> ApiError:
        return ApiError(413, f"the body is over the limit of {self._access.max_body_bytes / 2**20:.4g} MiB")


def _has_key(scope: Scope, headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token.strip()] if scheme.lower() == "bearer" else []
    protocols = [each.strip() for line in scope.get("subprotocols", ()) for each in line.split(",")]
    given += [each.removeprefix(_KEY_PROTOCOL) for each in protocols if each.startswith(_KEY_PROTOCOL)]
    return any(hmac.compare_digest(each.encode(errors="replace"), key.encode()) for each in given)
