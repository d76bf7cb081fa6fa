"""Works out how a profile would have changed the recorded bill of one log."""

from dataclasses import astuple, dataclass
from operator import add
from typing import NamedTuple

from pxcache_addon.offline.audit.catalog import Catalog
from pxcache_addon.offline.audit.sampling import Pick
from pxcache_addon.offline.audit.scanning import priced
from pxcache_addon.offline.audit.workers import Advance
from pxcache_addon.offline.lane import Lane, Profile
from pxcache_addon.offline.logs.reading import LogReading
from pxcache_addon.offline.recordings.rebuilt import Rebuilder
from pxcache_core.conversation.request import Request
from pxcache_core.engine import Engine
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.prompt.usage import Reply


class Job(NamedTuple):
    pick: Pick
    profile: Profile
    subscription: bool
    most_bytes: int  # of all its requests together; the log is cut short there


@dataclass(frozen=True)
class Change:
    """What a profile does to the bill, in dollars."""

    saved_usd: float = 0.0  # net of the renewals
    renewals_usd: float = 0.0
    rereads_usd: float = 0.0
    requests: int = 0  # from which these figures are scaled
    left_out: int = 0  # those of them that could not be rebuilt, and are taken to cost what they did

    def __add__(self, other: "Change") -> "Change":
        return Change(*map(add, astuple(self), astuple(other)))


def simulate(catalog: Catalog, job: Job, advance: Advance) -> Change:
    """Play one log under one profile, and scale the result to the bill that the log stands for.

    Replies that an earlier log holds are played too, since the conversation builds on them, but are not counted.
    """
    pick, models = job.pick, catalog.models
    lane, rebuilder = Lane(Engine(None, models, catalog.tools), job.profile), Rebuilder(models, str(pick.share.log))
    seen, at, size = set(pick.share.repeats), pick.share.log.written, 0
    played: list[float] = []  # the recorded cost of each request
    left_out: list[float] = []
    for logged in (logged for logged in LogReading(pick.share.log, keeps_text=True) if logged.is_billed):
        if len(played) + len(left_out) == pick.requests or size > job.most_bytes:
            break
        is_counted, at = logged.key not in seen, logged.sent.at or at
        seen.add(logged.key)
        try:
            one = rebuilder.request(logged)
            size += len(one.body) if is_counted else 0
            renewable = one.renewable and not job.subscription
            request = Request(one.host, one.path, one.body, at, subagent=one.subagent, renewable=renewable)
            lane.send(request, one.reply or Reply(), is_counted=is_counted)
            outcome = played
        except (Unreadable, UnicodeEncodeError):  # the second for half a character in an id
            outcome = left_out
        if is_counted:
            outcome.append(priced(logged, models, at)[1].input_usd or 0)
            advance()
    requests = len(played) + len(left_out) if size > job.most_bytes else pick.requests
    if requests == pick.share.requests:
        lane.finish()
    total, recorded_usd = lane.report.total, sum(played) + sum(left_out)
    scale = pick.usd / recorded_usd if recorded_usd else 0
    return Change(
        saved_usd=(sum(played) - (total.billed.usd or 0)) * scale,
        renewals_usd=(total.renewals.usd or 0) * scale,
        rereads_usd=lane.rereads_usd * scale,
        requests=requests,
        left_out=requests - len(played),
    )
