"""Stops markers whose entries are written and never read, and lets them start again when the traffic changes."""

from msgspec import Struct, structs

from pxcache_core.costs.reuse import Reuse
from pxcache_core.prompt.usage import Usage

_MOST_UNREAD = 5  # one read makes up for about four needless writes
_MOST_IGNORED = 3
_PAUSE_PER_IGNORED, _LONGEST_PAUSE = 8, 96  # in requests


class Returns(Struct, frozen=True, omit_defaults=True):
    """How new entries have fared for one program under one credential.

    Forecasts are made even while they set no markers, so the first request that would have read an entry ends a stop.
    """

    unread: int = 0  # new entries that were wanted since a request last came back for one
    ignored: int = 0  # requests in a row that did come back, and were billed a write and no read
    pause: int = 0  # requests that are still to go without markers, because the provider ignores or refuses them
    was_refused: bool = False  # the last request with markers was refused, and got through without them

    def worthwhile(self, reuse: Reuse) -> Reuse:
        """Return the forecast without the entries that have lately been written in vain."""
        if self.pause:
            return Reuse()
        if self.unread >= _MOST_UNREAD and not reuse.is_first_read:
            return structs.replace(reuse, recurs=reuse.warm, expected=0)
        return reuse

    def after(self, reuse: Reuse, usage: Usage, *, was_marked: bool, was_refused: bool) -> "Returns":
        """Return the counts after a request with this forecast was billed `usage`."""
        # A renewal keeps an entry for longer than a forecast can know, so the bill counts as well.
        was_renewed = reuse.expected and reuse.recurs > reuse.warm == 0 and 2 * (usage.read or 0) > (usage.input or 0)
        is_new = reuse.longest > reuse.warm
        unread = 0 if reuse.is_first_read or was_renewed else min(self.unread + is_new, _MOST_UNREAD)
        if was_refused:  # a single refusal may be about the place of one marker
            return Returns(unread, self.ignored, _LONGEST_PAUSE if self.was_refused else 0, was_refused=True)
        if was_marked and reuse.is_due and usage.written and usage.read == 0:
            ignored = self.ignored + 1
            pause = min(ignored * _PAUSE_PER_IGNORED, _LONGEST_PAUSE) if ignored >= _MOST_IGNORED else 0
            return Returns(unread, ignored, pause)
        return Returns(
            unread, 0 if usage.read else self.ignored, max(self.pause - 1, 0), self.was_refused and not was_marked
        )
