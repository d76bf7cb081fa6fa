# forwards
from pxcache_core.conversation import recurrence as _new
from pxcache_core.conversation.recurrence import WARMED as WARMED
from pxcache_core.conversation.recurrence import Recurrence as Recurrence
from pxcache_core.conversation.recurrence import takes_markers as takes_markers
from pxcache_core.conversation.recurrence import warm_up_key as warm_up_key
from pxcache_core.costs.prefixes import end_of_turn as _end_of_turn
from pxcache_core.prompt.memo import PrefixMemo as _PrefixMemo


def is_learnt(parsed, model):
    return _new.is_learnt(parsed.route.wire, parsed.prompt, model)


class Lookup:
    def __init__(self, view, parsed, model):
        self._lookup = _new.MarkerLookup(view, parsed.request, parsed.prompt, model, _PrefixMemo())
        self._lookup.expect()
        prefixes = self._lookup._prefixes
        self._own = prefixes.key(len(prefixes.blocks))
        self._parent = prefixes.key(_end_of_turn(prefixes.blocks[-1].turn - 1, prefixes.blocks))
        view.expect(_new.PREVIOUS_REQUESTS, self._own, self._parent)

    def find(self, lifetime, cache, *, has_parent):
        return self._lookup.find(self._own, self._parent if has_parent else None, lifetime, cache, is_retry=True)
