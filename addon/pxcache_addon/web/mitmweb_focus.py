"""Makes `@focus` mean the selected flow in pxcache's commands in mitmweb, and their output readable.

mitmweb keeps its selection in the browser, so on its server `@focus` stays the first flow for good. Only a script in
its interface can tell which flow the user means. The same script lays out the results, which mitmweb prints as JSON.
"""

from importlib import resources

from tornado import httputil, web

_SCRIPT = "mitmweb.js"


class _AddScript(web.OutputTransform):
    """Adds the script to mitmweb's one page."""

    def __init__(self, request: httputil.HTTPServerRequest) -> None:
        self._is_page = request.path == "/"

    def transform_first_chunk(
        self, status_code: int, headers: httputil.HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, httputil.HTTPHeaders, bytes]:
        if self._is_page and status_code == 200:
            chunk = chunk.replace(b"</head>", f'<script src="pxcache/{_SCRIPT}"></script></head>'.encode(), 1)
            headers["Content-Length"] = str(len(chunk))
        return status_code, headers, chunk


class _Script(web.RequestHandler):
    def get(self) -> None:
        self.set_header("Content-Type", "text/javascript")
        self.write((resources.files(__package__) / "static" / _SCRIPT).read_bytes())


def install(app: web.Application) -> None:
    """Serve the script from mitmweb's application. Doing so again, as a reload of the addon does, changes nothing."""
    if _AddScript not in app.transforms:
        app.transforms.insert(0, _AddScript)  # ahead of compression
        app.add_handlers(".*", [(f"/pxcache/{_SCRIPT}", _Script)])
