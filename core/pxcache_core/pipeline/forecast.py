"""Finds out whether a request would begin an epoch, by running the steps and the planner on it and storing nothing."""

from dataclasses import replace

from msgspec import structs

from pxcache_core.pipeline.commit import turn_of
from pxcache_core.pipeline.parsing import parse
from pxcache_core.pipeline.prepare import decided, is_aside, own_lineage
from pxcache_core.pipeline.request import Request
from pxcache_core.pipeline.resume import SharedCaches, resume
from pxcache_core.pipeline.settings import Settings
from pxcache_core.store.session import Session


def why_no_epoch(caches: SharedCaches, request: Request, settings: Settings) -> str:
    """Return why `request` would begin no epoch if it were sent now; empty if it would begin one.

    Forecasts have checkpoints of their own, so a run of them costs time only for what is new in each, and no
    request that is really sent builds on one.
    """
    caches, session = replace(caches, checkpoints=caches.forecasts), Session(caches.ledger, request.tenant)
    parsed = parse(request, caches.checkpoints.prefixes(request.tenant))
    parent = resume(caches, session, parsed, own_lineage(caches, session, parsed), settings)
    lineage = parent.checkpoint.lineage
    if is_aside(parsed, lineage):
        return "side request"
    if parent.cache is None:  # the planner could only guess, and would take an unknown conversation for a cold one
        return "the state of the cache is unknown"
    done = decided(caches, session, parent, trial=False)
    if parent.earlier:
        caches.checkpoints.take(request.tenant, parent.earlier.lineage.key)
    if done.changes.epoch:
        return "ledger fault" if session.fault else ""
    turn = lineage.turn or turn_of(session, done, parent.group)
    caches.checkpoints.publish(structs.replace(done.checkpoint, turn=turn))
    return done.changes.no_epoch or "no epoch was planned"
