"""ASGI middleware that checks access and request limits before any of the body is read."""

import asyncio
import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pneumo.reporting.page import load_template
from pneumo.utils.errors import PneumoError

LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}
PUBLIC_PATHS = ("/health",)
INVALID_TOKEN_MESSAGE = (
    "the token is missing or wrong. It is the password that pneumo serve was started with: "
    "open the page again and enter it, or send the header Authorization: Bearer TOKEN"
)
MAX_FILE_BYTES = 64_000_000
MAX_PENDING_UPLOADS = 16
UPLOAD_TIMEOUT_SECONDS = 120
MAX_BODY_BYTES = MAX_FILE_BYTES + 10_000  # including the multipart headers
TOO_LARGE_MESSAGE = f"the file is larger than the limit of {MAX_FILE_BYTES // 1_000_000} MB"
PRIVACY_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class AccessPolicy:
    """Which requests the server accepts.

    Args:
        host: The address to listen on.
        token: The secret that requests must send. Required unless `host` and all `names` are loopback addresses.
        names: Additional accepted values of the Host header.
    """

    def __init__(self, host: str = "127.0.0.1", token: str | None = None, names: Iterable[str] = ()) -> None:
        host_names = {name.lower() for name in (host, *names)}
        self.is_exposed = not all(map(_is_loopback, host_names))
        if self.is_exposed and token is None:
            raise PneumoError(
                "other machines could reach this server, so it needs a token: set PNEUMO_TOKEN or --token"
            )
        if token is not None and not re.fullmatch(r"[\w.~-]+", token, re.ASCII):
            raise PneumoError("the token may contain only ASCII letters, digits and . _ ~ -")
        self.host, self.token = host, token
        self.allowed_hosts = (
            LOOPBACK_HOSTS | host_names | ({socket.gethostname().lower()} if self.is_exposed else set())
        )

    def check_request(self, request: Request) -> None:
        """Reject a `request` with an unknown Host (DNS rebinding), a cross-site Origin or an invalid token."""
        host = request.headers.get("host", "").lower()
        server_address = (request.scope.get("server") or [None])[0]
        if re.sub(r":\d+$", "", host).strip("[]") not in self.allowed_hosts | {server_address}:
            raise HTTPException(403, "this host name is not allowed; see --allow-host")
        if request.headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "cross-origin requests are not allowed")
        if self.token and request.scope["path"] not in PUBLIC_PATHS:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            token = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
            if not secrets.compare_digest(token.encode(), self.token.encode()):
                raise HTTPException(401, INVALID_TOKEN_MESSAGE, {"WWW-Authenticate": "Bearer"})


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def build_error_response(error: HTTPException) -> JSONResponse:
    """Return `error` as JSON, with its reason under "error"."""
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def _build_rejection(request: Request, error: HTTPException) -> Response:
    """Return a login form if a browser opens the page without a valid token, and otherwise JSON."""
    if error.status_code == 401 and request.scope["path"] == "/" and "text/html" in request.headers.get("accept", ""):
        page = load_template("token.html").render(has_invalid_token="token" in request.query_params)
        return HTMLResponse(page, error.status_code, error.headers)
    return build_error_response(error)


class AccessMiddleware:
    """Apply `access` and the upload limits to the requests of `app`, and add privacy headers to its responses."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self.app = app
        self.access = access
        self.pending_uploads = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(PRIVACY_HEADERS)
            await send(message)

        request = Request(scope)
        is_upload = request.method == "POST"
        try:
            self.access.check_request(request)
            if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise HTTPException(413, TOO_LARGE_MESSAGE)
            if is_upload and self.pending_uploads >= MAX_PENDING_UPLOADS:
                raise HTTPException(
                    503, f"{MAX_PENDING_UPLOADS} uploads are already pending: try again", {"Retry-After": "1"}
                )
        except HTTPException as error:
            return await _build_rejection(request, error)(scope, receive, send_with_headers)
        self.pending_uploads += int(is_upload)
        try:
            return await self.app(scope, _limit_body(receive), send_with_headers)
        finally:
            self.pending_uploads -= int(is_upload)


def _limit_body(receive: Receive) -> Receive:
    """Limit the body's size, which a chunked request does not declare, and its time, since it occupies the queue."""
    deadline = asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_SECONDS
    size = 0

    async def receive_within_limits() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"the upload took more than {UPLOAD_TIMEOUT_SECONDS} seconds") from None
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE_MESSAGE)
        return message

    return receive_within_limits
