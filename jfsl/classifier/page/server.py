"""Serves the page on loopback, to whoever has the token in the printed address."""

import io
import logging
import secrets
import socket
from typing import Any

import flask
import waitress.server
from flask import request

from jfsl.classifier.page.session import PAGE, Session
from jfsl.data import examples, images
from jfsl.errors import InputError

_HOSTS = ["127.0.0.1", "localhost"]
_SIDES = {"small": 360, "large": 1600}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def listen(port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise InputError(f"A port is from 1 to 65535, not {port}.")
    try:
        return socket.create_server((_HOSTS[0], port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}. Choose another. {error.strerror}"
        ) from error


def server_for(session: Session, listener: socket.socket) -> tuple[Any, str]:
    """A server that is ready to `run`, and its address."""
    token = secrets.token_urlsafe(24)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A page of photos always queues.
    options: Any = {"threads": 8, "max_request_body_size": 2**20}
    app = application(session, token)
    server = waitress.server.create_server(app, sockets=[listener], **options)
    return server, f"http://{_HOSTS[0]}:{listener.getsockname()[1]}/?token={token}"


def application(session: Session, token: str) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config["TRUSTED_HOSTS"] = _HOSTS  # Another site's name may be made to point at loopback.

    @app.before_request
    def guard() -> None:
        # A cookie would also go to every other port of this machine.
        if not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            flask.abort(403, "Open the address that jfsl label printed, with its token.")
        if request.origin not in (None, f"http://{request.host}"):
            flask.abort(403, "Other pages may not use this one.")

    @app.after_request
    def restrict(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(InputError)
    @app.errorhandler(OSError)
    @app.errorhandler(MemoryError)
    def explain(error: Exception) -> Any:
        return {"error": str(error)}, 400

    @app.get("/")
    def page() -> str:
        return flask.render_template(
            "page.html", token=token, table=session.table.path.name, size=PAGE
        )

    @app.get("/photo/<int:number>/<any(small, large):size>")
    def photo(number: int, size: str) -> flask.Response:
        """Always decoded first: browsers lack some formats, and would run what others hold."""
        image = images.decode(examples.load(session.file(number)), side := _SIDES[size])
        image.thumbnail((side, side))
        image.save(content := io.BytesIO(), "JPEG", quality=88)
        headers = {"Cache-Control": "private, max-age=3600"}
        return flask.Response(content.getvalue(), headers=headers, mimetype="image/jpeg")

    @app.get("/state")
    def state() -> Any:
        return session.state(request.args.getlist("photo", int))

    @app.get("/view/<name>")
    def view(name: str) -> Any:
        start = min(max(request.args.get("start", 0, int), 0), len(session.pile.files))
        return session.view(name, start, request.args.get("label", ""))

    @app.get("/nearest/<int:number>")
    def nearest(number: int) -> Any:
        return session.nearest(number)

    @app.post("/labels")
    def label() -> Any:
        given = request.get_json()
        if not (
            isinstance(given, dict)
            and all(n.isdecimal() and isinstance(v, str) for n, v in given.items())
        ):
            raise InputError("Send each photo's number with its label.")
        session.label([(int(number), label) for number, label in given.items()])
        return {}

    @app.post("/rename")
    def rename() -> Any:
        match request.get_json():
            case {"old": str(old), "new": str(new)} if old:
                return {"name": session.table.rename(old, new)}
        raise InputError("Send the old name and the new one.")

    @app.post("/undo")
    def undo() -> Any:
        return session.undo()

    @app.post("/save")
    def save() -> Any:
        return {"message": session.save()}

    return app
