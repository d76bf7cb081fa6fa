"""Which steps a refusal is blamed on, and for how long a conversation then goes without them.

A step that made a refused form is not taken again. Cache markers and notes are different: the provider may refuse one
in a single place and take all others, and a conversation that gave them up would lose its cache. So they go on after
one refusal, and pause ever longer only while the refusals follow one another.
"""

from pxcache_core.conversation.match import Match
from pxcache_core.store.records import BREAKPOINTS, REPAIR, Pause

_MARKERS = frozenset({BREAKPOINTS})
_REPAIR = frozenset({REPAIR})
_PAUSED_ONLY = _MARKERS | _REPAIR
_PAUSE_GROWTH = 4
_LONGEST_PAUSE = 256  # in requests


def blamed(suspects: frozenset[str], accepted: frozenset[str]) -> frozenset[str]:
    """Return the likeliest causes of a refusal. `accepted` are the steps that the provider has taken before."""
    forms = suspects - _PAUSED_ONLY
    return forms - accepted or forms or suspects


def avoided(match: Match) -> frozenset[str]:
    """Return the steps that the conversation was refused for, and gives up for good."""
    if match.turn:
        steps = match.turn.avoided | match.turn.retracted
    elif match.parent and match.parent.answered:
        steps = match.parent.turn.avoided | match.parent.turn.retracted
    elif match.parent:
        steps = match.parent.turn.avoided
    else:
        steps = frozenset()
    return steps - _PAUSED_ONLY


def pauses(match: Match) -> dict[str, Pause]:
    """Return, by step, the refusals in a row that led up to this request."""
    if match.turn:
        return match.turn.pauses
    if match.parent is None:
        return {}
    parent = match.parent.turn
    if not match.parent.answered:
        return parent.pauses
    found = {}
    for step in _PAUSED_ONLY:
        pause = parent.pauses.get(step, Pause())
        if step in parent.retracted:
            length = _PAUSE_GROWTH**pause.refusals if pause.refusals else 0
            found[step] = Pause(pause.refusals + 1, min(length, _LONGEST_PAUSE))
        elif pause.left:
            found[step] = Pause(pause.refusals, pause.left - 1)
        elif pause.refusals and step not in parent.tried:
            found[step] = pause
    return found


def withheld(match: Match) -> frozenset[str]:
    """Return the steps that this request must go without."""
    steps = avoided(match) | {step for step, pause in pauses(match).items() if pause.left}
    if match.turn and match.turn.retracted:  # it is a second try, which the client sends itself
        steps |= _MARKERS
    if match.is_bound:  # without repair, its thinking would be refused for certain
        steps -= _REPAIR
    return steps
