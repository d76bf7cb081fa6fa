"""Answers each of the page's URLs."""

import asyncio
import base64
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256
from importlib import resources
from pathlib import Path

from mitmproxy import ctx, http
from mitmproxy.exceptions import OptionsError

from pxcache_addon.history.store import HistoryError
from pxcache_addon.proxy.service import Service, is_reverse
from pxcache_addon.reporting.recent import Store
from pxcache_addon.web import view
from pxcache_addon.web.access_guard import ROOT
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import BadQuery, Query
from pxcache_addon.web.status import Status
from pxcache_addon.web.viewer import Viewer
from pxcache_core.prompt.lru import Lru
from pxcache_core.steps.settings import PROFILES

_ASSETS = {
    f"{ROOT}/page.css": "text/css",
    f"{ROOT}/icon.svg": "image/svg+xml",
    **{f"{ROOT}/{script}.js": "text/javascript" for script in ("page", "place", "clocks", "idiomorph")},
}
_THREADS = 2  # of its own, so that many open pages cannot hold up a request's name lookup
_MOST_OPEN_PAGES = 4096
_SLIDING_S = 30  # how often a range that ends now is drawn again without new requests
_PAGE_IMAGE = re.compile(rf"{ROOT}/pages/(?P<key>(?:[0-9a-f]{{2}})+)/(?P<number>[1-9][0-9]{{0,3}})\.png")
_GUARDS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",  # prompt text must not reach the browser's disk
}


def answer(status: int, body: str | bytes = "", media_type: str = "text/plain", **headers: str) -> http.Response:
    if isinstance(body, str):
        body, media_type = body.encode(), f"{media_type}; charset=utf-8"
    return http.Response.make(status, body, _GUARDS | {"content-type": media_type} | headers)


class Site:
    def __init__(self, service: Service, status: Status, store: Store) -> None:
        self._service, self._status, self._store = service, status, store
        self._threads = ThreadPoolExecutor(_THREADS, "pxcache-page")
        self._etags: Lru[int, str] = Lru(_MOST_OPEN_PAGES)  # by a hash of all that a page depends on

    async def respond(self, flow: http.HTTPFlow, viewer: Viewer) -> http.Response:
        request = flow.request
        path = request.path.partition("?")[0].rstrip("/")
        methods = ("POST",) if path == f"{ROOT}/profile" else ("GET", "HEAD")
        if request.method not in methods:
            return answer(405, f"This address takes only {' and '.join(methods)}.", allow=", ".join(methods))
        if request.method == "POST":
            return self._switch(request.urlencoded_form.get("profile", ""), viewer)
        if path == ROOT:
            return await self._page(flow, viewer)
        if path == f"{ROOT}/status":
            return self._status_for(viewer)
        if path in _ASSETS:
            asset = resources.files(__package__) / "static" / Path(path).name
            return answer(200, asset.read_text("utf-8"), _ASSETS[path])
        if found := _PAGE_IMAGE.fullmatch(path):
            return self._image(bytes.fromhex(found["key"]), int(found["number"]), Query.of(request.path).tenant, viewer)
        return answer(404, f"Nothing is here. The page is at {ROOT}.") if path else answer(303, location=ROOT)

    async def _page(self, flow: http.HTTPFlow, viewer: Viewer) -> http.Response:
        status, is_told = self._status, viewer.sees_everybody
        scene = view.Scene(
            viewer,
            Query.of(flow.request.path),
            self._service.config.of_tenant(viewer.tenant or "").settings.profile,
            port=flow.client_conn.sockname[1],
            is_reverse=is_reverse(flow.client_conn),
            refused=tuple(status.still_refused) if is_told else (),
            tunnelled=tuple(sorted(status.tunnelled)) if is_told else (),
        )
        held = flow.request.headers.get("if-none-match", "").removeprefix("W/")  # a front end that compresses adds it
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._draw, scene, held)

    def _draw(self, scene: view.Scene, held_etag: str) -> http.Response:
        recorder = self._service.recorder
        recorder.flush()
        scene = replace(scene, is_importing=recorder.is_importing, problem=recorder.problem)
        try:
            return self._unless_held(scene, held_etag)
        except BadQuery as error:
            return answer(400, view.render_fault(scene, str(error)), "text/html")
        except HistoryError as error:
            cause = str(error) if scene.viewer.sees_everybody else "The history cannot be read just now."
            return answer(503, view.render_fault(scene, cause), "text/html")

    def _unless_held(self, scene: view.Scene, held_etag: str) -> http.Response:
        """Answer with the page, or with 304. Its ETag digests only what the viewer sees, and holds on any proxy."""
        history = self._service.history
        with history.reading() as everything:
            is_sliding = scene.query.since or scene.query.until
            state = hash(
                (scene, history, everything.revision, self._store.revision, is_sliding and time.time() // _SLIDING_S)
            )
        if self._etags.get(state) == held_etag:
            return answer(304, etag=held_etag)
        page = view.render(scene, history, self._prompts(scene.viewer))
        etag = f'"{sha256(page.encode()).hexdigest()[:32]}"'
        self._etags.put(state, etag)
        return answer(304, etag=etag) if etag == held_etag else answer(200, page, "text/html", etag=etag)

    def _prompts(self, viewer: Viewer) -> Prompts:
        return Prompts(viewer, self._store, self._service.engine.ledger, self._service.state.folder)

    def _status_for(self, viewer: Viewer) -> http.Response:
        if not viewer.sees_everybody:
            return answer(403, "Only an administrator can see the proxy's status.")
        return answer(200, json.dumps(self._status.as_json(), indent=2), "application/json")

    def _image(self, key: bytes, number: int, tenant: str, viewer: Viewer) -> http.Response:
        change = self._prompts(viewer).change(tenant, key)
        if change is None or number > len(change.pages):
            return answer(404, "This page image is no longer in memory.")
        page = change.pages[number - 1]
        return answer(200, base64.b64decode(page.data), page.media_type)

    def _switch(self, profile: str, viewer: Viewer) -> http.Response:
        if not viewer.is_local:
            return answer(403, "The profile of a shared proxy is set by its operator.")
        if profile not in PROFILES:
            return answer(400, f"The profile must be one of {', '.join(PROFILES)}.")
        try:
            ctx.options.update(pxcache_profile=profile)
        except OptionsError as error:
            return answer(409, f"The profile was not changed: {error}")
        self._service.console.say(f"switched to the {profile} profile")
        return answer(303, location=ROOT)
