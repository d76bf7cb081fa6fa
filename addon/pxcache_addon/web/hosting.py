"""Hosts a Flask app inside mitmproxy, for the requests that the access guard has admitted to it."""

import asyncio
import string
from collections.abc import Iterable
from contextlib import closing
from typing import Any
from urllib.parse import quote

import flask
from asgiref.sync import ThreadSensitiveContext
from mitmproxy import http
from mitmproxy.addons import asgiapp
from werkzeug.exceptions import HTTPException


class HostedApp:
    """A Flask app that answers flows. Its views run on threads of their own, and its `async` views on the event loop.

    An error in a view is raised by `serve`. Flask and mitmproxy would log its message, which may quote a prompt.
    """

    def __init__(self, most_threads: int) -> None:
        self._threads = asyncio.Semaphore(most_threads)
        self._app = flask.Flask(__name__, static_folder=None)
        self._app.config["PROPAGATE_EXCEPTIONS"] = True
        self._app.url_map.strict_slashes = False
        self._app.url_map.merge_slashes = False
        self._app.register_error_handler(HTTPException, _plain_error)

    def route(self, rule: str, view: flask.typing.RouteCallable, method: str = "GET") -> None:
        self._app.add_url_rule(rule, view_func=view, methods=[method], provide_automatic_options=False)

    async def serve(self, flow: http.HTTPFlow, **extra_environ: object) -> None:
        """Set the flow's response. Views find `extra_environ` in `flask.request.environ`.

        HEAD is answered like GET, since `asgiapp` takes the content length from the body. The caller drops the body.
        """
        errors: list[Exception] = []
        if flow.request.method == "HEAD":
            extra_environ["REQUEST_METHOD"] = "GET"

        def wsgi_app(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
            try:
                body: Any = self._app(environ | extra_environ, start_response)
            except Exception as error:
                errors.append(error)
                start_response("500 Internal Server Error", [])
                return []
            with closing(body):
                return list(body)

        flow.request.path = quote(flow.request.data.path, safe=string.punctuation)  # WSGI takes only ASCII
        async with self._threads, ThreadSensitiveContext():
            await asgiapp.serve(asgiapp.WSGIApp(wsgi_app, host="", port=None).asgi_app, flow)
        if errors:
            raise errors[0]


def _plain_error(error: HTTPException) -> flask.Response:
    """Answer a refusal in plain text, with the headers that belong to its status."""
    response = flask.Response(error.description, error.code, mimetype="text/plain")
    response.headers.extend(header for header in error.get_headers() if header[0] != "Content-Type")
    return response
