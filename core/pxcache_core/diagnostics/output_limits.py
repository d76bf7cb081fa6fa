"""Whether a host keeps to a request's limit on output, which decides what a renewal can cost there.

A first-party host does. A gateway may drop the limit or read 0 as no limit, so it has to show that it does not. A short
reply does not show that, since the model may have had little to say.
"""

import math

from pxcache_core.costs.spending import day_scope
from pxcache_core.diagnostics.synthetic import TOLERATED_OUTPUT
from pxcache_core.pipeline.synthetic import Form
from pxcache_core.prompt.usage import Reply
from pxcache_core.store.session import Session, Table

_PROOF_S = 86_400  # a gateway's software or routing can change

# When a reply last showed that the limit holds, by a digest of the key, the endpoint and the request's form.
_PROOFS = Table(b"P", float)


def is_proven(session: Session, subject: bytes, now: float) -> bool:
    """Return whether the last reply to such a request kept to its limit, and is recent."""
    shown_at = session.get(_PROOFS, subject)
    return shown_at is not None and abs(now - shown_at) < _PROOF_S


def note(session: Session, subject: bytes, now: float, *, was_kept: bool) -> None:
    """Store what a reply showed. One that did not show that the limit holds takes an earlier proof back."""
    shown_at = now if was_kept else -math.inf
    session.put(day_scope(now), _PROOFS.record(subject, shown_at))


def was_kept(form: Form, reply: Reply) -> bool:
    """Return whether a whole reply shows that the request's limit ended it, and not the model."""
    output = reply.usage.output
    if output is None or output > TOLERATED_OUTPUT or reply.refused:
        return False
    if reply.was_cut_off:
        return True
    return form.asks_for_nothing and output == 0 and not _has_content(reply)


def was_ignored(form: Form, reply: Reply) -> bool:
    """Return whether a reply shows that nothing limited it, even if it happens to be short."""
    if (reply.usage.output or 0) > TOLERATED_OUTPUT:
        return True
    return form.token_limit == 0 and _has_content(reply) and not reply.was_cut_off


def _has_content(reply: Reply) -> bool:
    return any(reply.text) or bool(reply.idents or reply.called)
