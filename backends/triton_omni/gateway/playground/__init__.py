"""A page for trying a pipeline. It is a client of the OpenAI routes like any other."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Response

_FILES = Path(__file__).with_name("static")
# The system's own table may call a script plain text, which a browser then refuses to run.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # no string can then be parsed as markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could leave a mix of old and new modules
}


def mount(app: FastAPI) -> None:
    """A route for each file, so that no request names a path on the disk."""
    for file in _FILES.iterdir():
        if file.suffix in _TYPES:
            app.add_route("/" if file.name == "index.html" else f"/playground/{file.name}", _sender(file))


def _sender(file: Path) -> Callable[[object], Awaitable[Response]]:
    content = file.read_bytes()

    async def send(_request: object) -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    return send
