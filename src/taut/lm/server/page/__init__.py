"""Serve the chat page. It is a client of the server's API, made of the static files in this folder."""

import json
import math
from pathlib import Path

import xxhash
from fastapi import FastAPI, HTTPException, Request, Response

from taut.report.meaning import KL_MEANINGS

# Python's mimetypes reads the Windows registry, which often calls a script plain text, and a browser then refuses it.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # After an upgrade, a browser must not mix old modules with new ones.
}


def _read_files() -> dict[str, bytes]:
    files = {path.name: path.read_bytes() for path in Path(__file__).parent.iterdir() if path.suffix in _TYPES}
    meanings = [{"most": most if math.isfinite(most) else None, "words": words} for most, words in KL_MEANINGS.items()]
    return files | {"kl-meanings.js": f"export default {json.dumps(meanings)};\n".encode()}


def add_page(app: FastAPI) -> None:
    """Add the page at `/`, and its files under `/page/`. They hold no secret, so they need no API key."""
    files = _read_files()
    index = files.pop("index.html")

    def respond(request: Request, content: bytes, suffix: str) -> Response:
        headers = _HEADERS | {"ETag": f'"{xxhash.xxh3_64_hexdigest(content)}"'}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[suffix])

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page(request: Request) -> Response:
        return respond(request, index, ".html")

    @app.api_route("/page/{name}", methods=["GET", "HEAD"])
    async def page_file(request: Request, name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return respond(request, files[name], Path(name).suffix)
