"""A tenant's daily spending on shadow checks, kept in the ledger so that its cap holds across restarts and proxies."""

import math
import threading

from pxcache_core.store.session import CachedLedger, Session, Table

_TOTALS = Table(b"$", float, immutable=True)  # by day and entry number: the day's total after that entry
_DAY_S = 86_400


class Spending:
    """Each entry is stored under the next free number, so two processes cannot both take the last dollar."""

    def __init__(self, ledger: CachedLedger, tenant: str = "") -> None:
        self.ledger, self._tenant = ledger, tenant
        self._last = (0, 0, 0.0)  # the day, the number of entries seen, and their total
        self._lock = threading.Lock()

    def add(self, usd: float, at: float, cap: float = math.inf) -> bool:
        """Add to the total of the day (UTC) of `at`. Return false if that would pass `cap`, or cannot be stored."""
        day = int(at // _DAY_S)
        with self._lock:
            _, entries, total = self._last if self._last[0] == day else (day, 0, 0.0)
            while True:
                session, key = Session(self.ledger, self._tenant), b"%d/%d" % (day, entries)
                if (stored := session.get(_TOTALS, key)) is not None:
                    self._last = _, entries, total = day, entries + 1, stored
                elif session.fault or total + usd > cap:
                    return False
                elif session.add(b"shadow %d" % day, _TOTALS.record(key, total + usd)):
                    return True
                elif session.fault:
                    return False
