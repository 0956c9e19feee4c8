"""Serves the labelling page on loopback, to that page alone.

Every URL starts with a secret token, which is new on each run. The Host header is checked against DNS rebinding, and
the Origin header against requests from other pages.
"""

import logging
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import flask
import waitress
from waitress.server import BaseWSGIServer
from werkzeug.exceptions import HTTPException

from kshot_jax.errors import InputError
from kshot_jax.web.edits import ConflictError
from kshot_jax.web.label_store import StorageError, compute_model_id
from kshot_jax.web.routes import STATIC_DIRECTORY, create_blueprint
from kshot_jax.web.session import Session

_LOOPBACK = "127.0.0.1"
_DYNAMIC_PORTS = range(49152, 65536)
_MAX_REQUEST_BYTES = 16 * 2**20
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(session: Session, token: str, port: int) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.register_blueprint(create_blueprint(session), url_prefix=f"/{token}")
    allowed_hosts = {f"{name}:{port}".removesuffix(":80") for name in (_LOOPBACK, "localhost")}

    @app.before_request
    def check_access() -> flask.Response | None:
        host = flask.request.headers.get("Host")
        origin = flask.request.headers.get("Origin", f"http://{host}")
        request_token = flask.request.path.split("/")[1]
        has_token = secrets.compare_digest(request_token.encode(), token.encode())
        if has_token and host in allowed_hosts and origin == f"http://{host}":
            return None
        return flask.Response((STATIC_DIRECTORY / "forbidden.html").read_bytes(), 403, mimetype="text/html")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(InputError)
    @app.errorhandler(OSError)
    @app.errorhandler(HTTPException)
    def format_error(error: Exception) -> tuple[dict[str, str | None], int]:
        """Return the error as JSON. The client retries after any status but 400 and 409."""
        match error:
            case HTTPException():
                return {"error": error.description}, error.code or 500
            case ConflictError():
                return {"error": str(error), "merge_target": error.merge_target}, 409
            case _:
                return {"error": str(error)}, 503 if isinstance(error, StorageError | OSError) else 400

    return app


def open_listener(port: int, model_path: Path) -> socket.socket:
    """Listen on `port`. For port 0, prefer one that depends on the model, so that old tabs find a restarted server."""
    if port == 0:
        index = int(compute_model_id(model_path), 16) % len(_DYNAMIC_PORTS)
        with suppress(OSError):
            return socket.create_server((_LOOPBACK, _DYNAMIC_PORTS[index]))
    try:
        return socket.create_server((_LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port} ({error}). Choose another, or leave --port out.") from error


def create_server(session: Session, listener: socket.socket) -> tuple[BaseWSGIServer, str]:
    """Return a server whose `run` serves the page until Ctrl+C, and the page's URL."""
    token = secrets.token_urlsafe(24)
    port = listener.getsockname()[1]
    app = create_app(session, token, port)
    # A browser opens six connections, and a label must not wait behind thumbnails.
    server = waitress.create_server(app, sockets=[listener], threads=8, max_request_body_size=_MAX_REQUEST_BYTES)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Queued thumbnail requests are expected.
    return server, f"http://{_LOOPBACK}:{port}/{token}/"
