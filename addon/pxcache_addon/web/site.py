"""What each of the page's addresses answers."""

import asyncio
import base64
import json
import re
from importlib import resources
from pathlib import Path

from mitmproxy import ctx, http
from mitmproxy.exceptions import OptionsError

from pxcache_addon.proxy.service import Service, is_reverse
from pxcache_addon.web import view
from pxcache_addon.web.door import ROOT
from pxcache_addon.web.status import Status
from pxcache_addon.web.store import Store
from pxcache_core.settings import PROFILES

_ASSETS = {f"{ROOT}/page.css": "text/css", f"{ROOT}/page.js": "text/javascript", f"{ROOT}/icon.svg": "image/svg+xml"}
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

    async def respond(self, flow: http.HTTPFlow) -> http.Response:
        request = flow.request
        path = request.path.partition("?")[0].rstrip("/")
        methods = ("POST",) if path == f"{ROOT}/profile" else ("GET", "HEAD")
        if request.method not in methods:
            return answer(405, f"This address takes only {' and '.join(methods)}.", allow=", ".join(methods))
        if request.method == "POST":
            return self._switch(request.urlencoded_form.get("profile", ""))
        if path == ROOT:
            return await self._page(flow)
        if path == f"{ROOT}/status":
            return answer(200, json.dumps(self._status.as_json(), indent=2), "application/json")
        if path in _ASSETS:
            asset = resources.files(__package__) / "static" / Path(path).name
            return answer(200, asset.read_text("utf-8"), _ASSETS[path])
        if found := _PAGE_IMAGE.fullmatch(path):
            return self._image(bytes.fromhex(found["key"]), int(found["number"]))
        return answer(404, f"Nothing is here. The page is at {ROOT}.") if path else answer(303, location=ROOT)

    async def _page(self, flow: http.HTTPFlow) -> http.Response:
        status, profile = self._status, self._service.config.settings.profile
        refused, tunnelled = tuple(status.still_refused), () if self._store.revision else tuple(status.tunnelled)
        revision = f'"{hash((status.started, self._store.revision, profile, refused, tunnelled)):x}"'
        if flow.request.headers.get("if-none-match") == revision:
            return answer(304, etag=revision)
        scene = view.Scene(
            self._store.overview(),
            revision,
            profile,
            status.started,
            port=flow.client_conn.sockname[1],
            is_reverse=is_reverse(flow.client_conn),
            refused=refused,
            tunnelled=tunnelled,
        )
        page = await asyncio.to_thread(view.render, self._store, scene, dict(flow.request.query))
        return answer(200, page, "text/html", etag=revision)

    def _image(self, key: bytes, number: int) -> http.Response:
        change = self._store.change(key)
        if change is None or number > len(change.pages):
            return answer(404, "This page image is no longer in memory.")
        page = change.pages[number - 1]
        return answer(200, base64.b64decode(page.data), page.media_type)

    def _switch(self, profile: str) -> http.Response:
        if profile not in PROFILES:
            return answer(400, f"The profile must be one of {', '.join(PROFILES)}.")
        try:
            ctx.options.update(pxcache_profile=profile)
        except OptionsError as error:
            return answer(409, f"The profile was not changed: {error}")
        self._service.console.say(f"switched to the {profile} profile")
        return answer(303, location=ROOT)
