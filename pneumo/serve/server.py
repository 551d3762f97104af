"""Bind the socket and run the HTTP server."""

import logging
import os
import socket

import uvicorn

from pneumo.inference.predictor import Predictor
from pneumo.reporting.prediction_page import describe_predictions
from pneumo.serve.app import create_app
from pneumo.serve.middleware import AccessPolicy
from pneumo.utils.errors import PneumoError
from pneumo.utils.log import DISCLAIMER

log = logging.getLogger(__name__)


def serve_model(model: Predictor, access: AccessPolicy, port: int) -> None:
    """Serve `model` on `port` of the host of `access`, until interrupted. Port 0 selects a free port."""
    # The access log would contain the token. WebSocket requests would bypass the middleware.
    config = uvicorn.Config(create_app(model, access), access_log=False, log_level="error", ws="none")
    with _bind_socket(access.host, port) as server_socket:
        for message in describe_predictions(model, 0, 0):
            log.info(message)
        log.info(DISCLAIMER)
        if access.is_exposed:
            log.info(
                "Plain HTTP is not encrypted: on a network that you do not trust, use an SSH tunnel or a TLS proxy."
            )
        if access.token:
            log.info("The page will ask for the token.")
        log.info(f"Serving {model.title} at {_format_url(access, server_socket.getsockname()[1])} (Ctrl+C stops it)")
        uvicorn.Server(config).run([server_socket])


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bind without uvicorn, to report a port in use in one line and to log the port that 0 selects."""
    try:
        server_socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise PneumoError(f"cannot listen on {host}, port {port} ({reason}): choose another --port or --host") from None
    # asyncio does not set this on such a socket, and each small response would wait 40 ms.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


def _format_url(access: AccessPolicy, port: int) -> str:
    host = socket.gethostname() if access.host in ("", "0.0.0.0", "::") else access.host
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}/"
