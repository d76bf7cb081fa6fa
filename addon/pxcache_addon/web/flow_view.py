"""pxcache in mitmweb and mitmproxy: a comment and a marker on each LLM flow, content views, and two commands."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from mitmproxy import command, ctx, http
from mitmproxy.exceptions import CommandError
from mitmproxy.flow import Flow
from mitmproxy.hooks import UpdateHook

from pxcache_addon.proxy import codings, compat, replays
from pxcache_addon.proxy.flows import HANDLED
from pxcache_addon.proxy.reports import Report
from pxcache_addon.proxy.service import Service
from pxcache_addon.reporting.diff_text import diff_tables
from pxcache_addon.reporting.escaping import escape_control_lines
from pxcache_addon.reporting.figures import real_miss
from pxcache_addon.reporting.inspection import inspection
from pxcache_addon.reporting.summary import one_line
from pxcache_addon.reporting.table import as_text
from pxcache_addon.storage.history import HistoryError
from pxcache_core.diagnostics.details import DETAILS
from pxcache_core.diagnostics.diff import diff_prompts, read_any
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.blocks import Prompt
from pxcache_core.prompt.jsonio import Unreadable, parse
from pxcache_core.store.view import LedgerView

T = TypeVar("T")

# Keys in a flow's metadata.
_NOTE = "pxcache_note"  # its newest event's id, and what pxcache wrote on the flow
_EARLIER = "pxcache_earlier"  # for the id of each event before a replay, a checksum of the client's body

_NO_EVENT = "pxcache has no event for this flow: it is no LLM call, or its reply has not ended yet."
_NO_CALL = "pxcache has not read this flow: it is no LLM call, or it was passed on unread."
_OTHER_VIEWS = "The view pxcache-changes shows what pxcache changed here, and pxcache-original what the client sent."
_CHANGES = "Lines with - are only in the client's request, and lines with + only in the one that pxcache sent."


class FlowView:
    name = "pxcache-flow-view"

    def __init__(self, service: Service) -> None:
        self._service = service
        service.events.listen_on_loop(self._annotate)

    def load(self, loader: object) -> None:
        compat.add_content_view("pxcache", partial(_view, self._overview), _is_explained_request)
        compat.add_content_view("pxcache-changes", partial(_view, _changes), lambda flow, message: False)
        compat.add_content_view("pxcache-original", partial(_view, _original), lambda flow, message: False)

    def running(self) -> None:
        app = getattr(ctx.master, "app", None)  # only mitmweb has one
        if app:
            from pxcache_addon.web import mitmweb_focus  # mitmdump should not load a web server

            mitmweb_focus.install(app)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        """Take the old verdict off a replayed flow, and note its request for the comparison with a later one."""
        if flow.is_replay != "request" or _NOTE not in flow.metadata:
            return
        if replays.is_replay_of_call(flow):
            flow.metadata.setdefault(_EARLIER, {})[_event_id(flow)] = replays.checksum(replays.clients_request(flow))
        _write_note(flow, "", "", "")

    @command.command("pxcache.inspect")  # type: ignore[untyped-decorator]
    def inspect(self, flow: Flow) -> Sequence[str]:
        """Explain an LLM flow: its bill, its cache miss, its layers and what each step did."""
        return self._explain(flow).split("\n")

    @command.command("pxcache.diff")  # type: ignore[untyped-decorator]
    def diff(self, flows: Sequence[Flow]) -> Sequence[str]:
        """Compare the clients' own requests in two LLM flows, or in one and the one before it in its conversation."""
        if len(flows) not in (1, 2):
            raise CommandError(f"pxcache.diff takes one flow or two, not {len(flows)}.")
        if len(flows) == 2:
            earlier, later = map(_clients_request, sorted(flows, key=lambda flow: flow.timestamp_created))
        else:
            later = _clients_request(flows[0])
            earlier = self._before(flows[0])
        return as_text(diff_tables(diff_prompts(_prompt(earlier), _prompt(later)), show_text=True)).split("\n")

    def _annotate(self, report: Report) -> None:
        if self._service.keeps_flows:
            _write_note(report.flow, one_line(report.event), marker_of(report.event), report.event.id)

    def _overview(self, flow: Flow) -> str:
        return f"{_OTHER_VIEWS}\n\n{self._explain(flow, every_layer=True)}"

    def _explain(self, flow: Flow, *, every_layer: bool = False) -> str:
        event = self._event(flow)
        detail = LedgerView(self._service.engine.ledger, event.tenant).get(DETAILS, event.id.encode())
        return inspection(event, detail, every_layer=every_layer)

    def _event(self, flow: Flow) -> Event:
        """Return a flow's event from the history, which also has those of flows that were loaded from a file."""
        event_id = _event_id(flow)
        if not event_id:
            raise CommandError(_NO_EVENT)
        self._service.recorder.flush()
        try:
            with self._service.history.reading() as view:
                event = view.event(event_id)
                if event:
                    return view.whole(event)
        except HistoryError as error:
            raise CommandError(str(error)) from None
        raise CommandError(f"pxcache has no event {event_id}: the reply has not ended, or the history has dropped it.")

    def _before(self, flow: Flow) -> http.Request:
        """Return the client's request that this one was compared with."""
        event = self._event(flow)
        if not event.compared_with:
            raise CommandError(f"Request {event.id} has no earlier request in its conversation; name two flows.")
        for other in ctx.master.commands.call("view.flows.resolve", "@all"):
            request = _request_of_event(other, event.compared_with)
            if request:
                return request
        raise CommandError(f"The earlier request, {event.compared_with}, is not in the flow list; name two flows.")


def _view(text_of: Callable[[Flow], str], flow: Flow | None) -> str:
    """Return the text of a content view, or why the flow has none."""
    if flow is None:
        return _NO_EVENT
    try:
        return text_of(flow)
    except CommandError as error:
        return str(error)


def _changes(flow: Flow) -> str:
    """Return the lines that pxcache changed in a request. Both bodies are the flow's own, so nothing more is kept."""
    from pxcache_addon.web.body_changes import changed_lines  # a proxy should start without the highlighter

    client = _client_json(flow)
    assert isinstance(flow, http.HTTPFlow)
    lines = changed_lines(client, _json(flow.request))
    return f"{_CHANGES}\n{lines}" if lines else "The request went as the client sent it."


def _original(flow: Flow) -> str:
    """Return the client's own body, as indented JSON."""
    return escape_control_lines(json.dumps(_client_json(flow), indent=2, ensure_ascii=False))


def _client_json(flow: Flow) -> Any:
    if not flow.metadata.get(HANDLED):
        raise CommandError(_NO_CALL)
    return _json(_clients_request(flow))


def _is_explained_request(flow: Flow | None, message: http.Message | None) -> bool:
    """Return whether pxcache's view is the best one for a message: the request of a flow that has an event."""
    if not isinstance(flow, http.HTTPFlow) or message is not flow.request:
        return False
    return bool(flow.metadata.get(HANDLED)) and bool(flow.metadata.get(_NOTE, {}).get("id"))


def _write_note(flow: Flow, comment: str, marker: str, event_id: str) -> None:
    """Set the flow's comment and marker, unless the user has set their own."""
    earlier = flow.metadata.get(_NOTE, {})
    written = {"comment": comment, "marked": marker}
    for field, value in written.items():
        if getattr(flow, field) in ("", earlier.get(field)):
            setattr(flow, field, value)
    flow.metadata[_NOTE] = {"id": event_id, **written}
    ctx.master.addons.trigger(UpdateHook([flow]))  # the flow's own hooks may be over by now


def marker_of(event: Event) -> str:
    if event.has_failed:
        return ":x:"
    if real_miss(event):
        return ":red_circle:"
    if event.epoch or event.miss:
        return ":purple_circle:"
    return ":green_circle:" if event.usage.read else ":white_circle:"


def _event_id(flow: Flow) -> str:
    """Return the id of the flow's newest event. It is empty for a flow that has none."""
    if _NOTE in flow.metadata:
        return str(flow.metadata[_NOTE].get("id", ""))
    return str(flow.metadata.get(HANDLED, ""))


def _request_of_event(flow: Flow, event_id: str) -> http.Request | None:
    """Return the client's request of an event, if the flow has it. A replayed flow has had several events."""
    if _event_id(flow) == event_id:
        return _clients_request(flow)
    checksum = flow.metadata.get(_EARLIER, {}).get(event_id)
    if checksum is None or not isinstance(flow, http.HTTPFlow):
        return None
    known = (replays.clients_request(flow), replays.first_request(flow))
    return next((request for request in known if replays.checksum(request) == checksum), None)


def _clients_request(flow: Flow) -> http.Request:
    """Return the request as the client sent it."""
    if not isinstance(flow, http.HTTPFlow) or flow.websocket:
        raise CommandError("Only HTTP requests can be compared; for a WebSocket, use pxcache.inspect or the page.")
    return replays.clients_request(flow) if flow.metadata.get(HANDLED) else flow.request


def _prompt(request: http.Request) -> Prompt:
    return _read(request, lambda body: read_any(body, request.path))


def _json(request: http.Request) -> Any:
    return _read(request, lambda body: parse(body).value)


def _read(request: http.Request, reader: Callable[[bytes], T]) -> T:
    try:
        return reader(codings.body_of(request))
    except Unreadable as error:
        raise CommandError(f"The request to {request.pretty_host} cannot be read: {error}") from None
