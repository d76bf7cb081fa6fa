"""Explains why no request arrived or nothing was saved."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from pxcache_addon.launch.routing import exemptions
from pxcache_addon.reporting.summary import counted, percent
from pxcache_core.catalog.models import ModelTable
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.jsonio import Json

_MAIN_HOSTS = ("api.anthropic.com", "api.openai.com", "chatgpt.com", "generativelanguage.googleapis.com")
_BASE_URL_VARIABLES = ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "OPENAI_API_BASE", "GOOGLE_GEMINI_BASE_URL")
_MOST_NAMED = 4


def for_no_traffic(status: Json, environ: Mapping[str, str]) -> list[str]:
    """List likely causes, from the proxy's status and the client's environment."""
    found = [
        f"{variable} names {host}, which is read only with --set pxcache_hosts={host}."
        for variable, host in _other_providers(environ)
    ]
    if hidden := exempted_hosts(environ):
        found.append(f"NO_PROXY keeps these from the proxy: {_some(hidden)}.")
    if refused := status["certificate_refused_hosts"]:
        found.append(f"A client did not trust the proxy's certificate for {_some(refused)}.")
    if tunnelled := status["tunnelled_hosts"]:
        found.append(f"Passed on unopened: {_some(tunnelled)}. If one is your provider, add --set pxcache_hosts=HOST.")
    return found


def exempted_hosts(environ: Mapping[str, str]) -> list[str]:
    rule = {"no": ",".join(exemptions(environ))}
    return [host for host in _MAIN_HOSTS if proxy_bypass_environment(host, rule)]


def _other_providers(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for variable in _BASE_URL_VARIABLES:
        with suppress(ValueError):
            url = urlsplit(environ.get(variable, ""))
            if url.hostname and not ModelTable().knows_host(url.hostname):
                yield variable, url.netloc.rpartition("@")[2]


def for_no_saving(events: Collection[Event]) -> list[str]:
    """List likely causes, from whole events given oldest first."""
    skipped = Counter(event.skipped for event in events if event.kind == "skipped")
    found = [f"{counted(count, 'request')} went unread: {reason}." for reason, count in skipped.most_common(2)]
    failed = Counter(str(event.status or "no reply") for event in events if event.outcome != "ok")
    if failed:
        found.append(f"{counted(failed.total(), 'request')} failed ({_some(failed)}).")
    turns = [event for event in events if event.kind == "turn" and event.outcome == "ok"]
    if not turns:
        return found or ["No request was a turn of a conversation; side requests and token counts are left alone."]
    return [*found, _for_turns(turns)]


def _for_turns(turns: list[Event]) -> str:
    if turns[-1].profile == "observe":
        return "The profile is observe, which changes nothing. Try --profile balanced."
    if any(layer.reason == "signed" for layer in turns[-1].layers):
        return (
            "The requests are signed, and so only watched. With your own AWS keys, try --set pxcache_aws_resign=true."
        )
    if any(event.miss and event.miss.cause is Cause.EPOCH for event in turns):
        return "Old turns were rewritten just now, which costs once and pays back over the turns that follow."
    if steps := sorted({step for event in turns for step in event.steps}):
        return f"What was done ({', '.join(steps)}) has not paid yet: a cache entry pays when a later turn reads it."
    chars: Counter[str] = Counter()
    for latest in {event.conversation: event for event in turns}.values():
        for layer in latest.layers:
            chars[layer.reason or "unchanged"] += layer.chars * (layer.kind == "result")
    if not chars.total():
        return "There was no tool output, which is where the saving comes from."
    shares = ", ".join(f"{reason} {percent(size / chars.total())}" for reason, size in (+chars).most_common(3))
    return f"All tool output was best left as it came: {shares}. Savings grow as a conversation does."


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[-_MOST_NAMED:]) + more
