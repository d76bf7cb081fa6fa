"""The failures among the latest requests, which the page shows ahead of all figures."""

from typing import NamedTuple

from pxcache_addon.reporting.summary import ending
from pxcache_addon.storage.history_view import View
from pxcache_core.diagnostics.event import Event

_LATEST = 50
_MOST_KINDS = 4
_MEANINGS = {
    400: "The provider found the request invalid.",
    401: "The provider did not accept the API key or the login.",
    402: "The account has a billing problem.",
    403: "The key or the login may not do this.",
    404: "The provider does not know the model or the address.",
    413: "The request was too large.",
    429: "A rate limit or a quota was reached.",
}


class FailureKind(NamedTuple):
    """The requests that failed in the same way."""

    newest: Event
    requests: int
    meaning: str


class Failures(NamedTuple):
    failed: int
    among: int  # the latest requests that were looked at
    is_ongoing: bool  # the very latest one failed
    kinds: list[FailureKind]  # newest first


def latest_failures(view: View) -> Failures | None:
    """Return how the view's latest requests failed, or None if none of them did."""
    latest = [event for event in view.events(_LATEST) if event.is_request and not event.asks_for_resend]
    by_ending: dict[str, list[Event]] = {}
    for event in latest:
        if event.has_failed:
            by_ending.setdefault(ending(event), []).append(event)
    if not by_ending:
        return None
    kinds = [FailureKind(events[0], len(events), _meaning(events[0])) for events in by_ending.values()]
    return Failures(sum(kind.requests for kind in kinds), len(latest), latest[0].has_failed, kinds[:_MOST_KINDS])


def _meaning(event: Event) -> str:
    if event.status is None:
        return "No reply came: the provider could not be reached, or the client did not wait."
    if event.outcome == "aborted":
        return "The reply broke off, as when its user interrupts an agent."
    if event.outcome == "error" or event.status >= 500:
        return "The provider was overloaded, or had a fault."
    return _MEANINGS.get(event.status, "")
