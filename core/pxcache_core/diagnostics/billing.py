"""What was billed, against what the client's own request would have been, with its own cache hits."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct, structs

from pxcache_core.catalog.models import Model
from pxcache_core.costs.cache import TOLERATED_LOSS, CacheState, Shape
from pxcache_core.costs.lifetime import lifetime_name
from pxcache_core.costs.prices import FindModel, cost_of, units
from pxcache_core.diagnostics import sides
from pxcache_core.diagnostics.branch_store import Branch, Parked
from pxcache_core.diagnostics.sides import Side
from pxcache_core.prompt.usage import Usage


class Bill(Struct, frozen=True):
    """A request's cost. Units are plain input tokens, weighted by cache price; dollars are null if unpriced."""

    billed_basis: str  # reported, or estimated where the provider gave no usage or no cache figure
    direct_basis: str  # estimated, counted by the provider, or unchanged: the same request was sent
    billed_tokens: int
    direct_tokens: int
    saved_tokens: int
    billed_units: float
    direct_units: float
    billed_usd: float | None
    direct_usd: float | None
    saved_usd: float | None
    recovered_tokens: int = 0  # read from an entry that would have expired but for renewals
    recovered_usd: float | None = 0.0  # what writing them again would have cost, over reading them
    output_usd: float | None = None  # all other figures are of input alone, but for pxcache's own requests
    predicted_read: int = 0  # the tokens that the model of the cache expected the request to read


@dataclass(frozen=True)
class Counted:
    """The provider's own count of the client's request, and of its part up to the last cache marker."""

    whole: int
    cacheable: int
    sent: int | None = None  # the sent request's, if some blocks were left out of all three

    def completed(self, size: int | None) -> "Counted | None":
        """Return the counts with the blocks that were left out, given the reported size of the sent request."""
        if self.sent is None:
            return self
        return (
            Counted(self.whole + size - self.sent, self.cacheable + size - self.sent)
            if size and size >= self.sent
            else None
        )


@dataclass
class Account:
    """Both sides of one request. Their shapes are scaled so that the sent one adds up to the reported input."""

    client: Side
    sent: Side
    usage: Usage
    direct_basis: str
    reported_before: int | None = None  # the input tokens of the previous request, if this one should read them all
    counted_before: int | None = None  # what the client's previous request left in the cache
    renewed: bool = False  # the previous request's entry is warm only because of renewals

    @classmethod
    def of(
        cls,
        client: Shape,
        sent: Shape,
        branch: Branch | None,
        usage: Usage,
        now: float,
        *,
        changed: bool,
        counted: Counted | None,
        offset: int = 0,
        switched_to: Parked | None = None,
        head_is_shared: Callable[[], bool] = lambda: True,
    ) -> "Account":
        """Return the account of a request that follows `branch`.

        `switched_to` is given if a changed model or setting has cut the request off from that one's entries. `offset`
        is that of the break in the client's request.
        """
        _scale(client, sent, usage.size or min(sent.tokens, usage.input or sent.tokens), counted)
        kept_alive = branch is not None and branch.client_warmth.expires < now <= branch.sent_warmth.expires
        basis = "unchanged" if not (changed or kept_alive) else "counted" if counted else "estimated"
        both = sides.on_record(client, sent, branch, now, offset)
        if switched_to:
            both = sides.after_switch(both, switched_to)
        elif not usage.summed:  # a later pass reads what the first one wrote
            both = sides.as_read_shows(both, branch, usage.read or 0, head_is_shared)
        account = cls(*both, _with_lifetime(usage, sent), basis)
        if branch:
            cache = branch.sent_warmth
            account.reported_before = branch.left_for(sent.tokens) if both.sent.hit == len(branch.sent) else None
            account.counted_before = branch.counted if counted else None
            account.renewed = not switched_to and cache.expires - (cache.last_used - branch.at) < now <= cache.expires
        return account

    @property
    def predicted(self) -> int:
        return self.sent.forecast

    @property
    def read(self) -> int:
        """The tokens that the request read. Counts that add up several passes give only the most that it can have."""
        if self.usage.read is None:
            return self.predicted
        return min(self.usage.read, self.predicted) if self.usage.summed else self.usage.read

    @property
    def is_read_reported(self) -> bool:
        return self.usage.read is not None and not self.usage.summed

    @property
    def reports_writes(self) -> bool:
        """Whether the count of written tokens says anything. Some hosts give zero for a cache that fills by itself."""
        return self.usage.written is not None and (self.usage.written > 0 or self.sent.shape.needs_markers)

    @property
    def context(self) -> int | None:
        """The tokens that the last of several passes left in the cache, or None after a single pass."""
        usage, last = self.usage, self.usage.last_pass
        if usage.summed:
            return self.sent.shape.tokens
        cached = (last.read or 0) + (last.written or 0)
        return cached if usage.compacted else max(cached, usage.input or 0) if usage.passes else None

    @property
    def _as_predicted(self) -> bool:
        """Return whether the cache read is near the forecast, or near the last request's reported input.

        The second covers a provider that counts what the request does not show, such as sealed reasoning.
        """
        expected = (self.predicted, self.reported_before or self.predicted)
        return any(abs(self.read - tokens) <= self.sent.slack(tokens) for tokens in expected)

    @property
    def missed_prediction(self) -> bool:
        return not (self._as_predicted or self.usage.compacted) and self.read < self.predicted / 2

    def warmths_after(self, model: str, bill: Bill, *, missed: bool) -> tuple[CacheState, CacheState]:
        """Return what the client's request and the sent one leave in the cache. `missed` says that it lost entries."""
        # A cache that does not report its writes is taken to have made them.
        rewritten = not self.reports_writes or 2 * (self.usage.written or 0) >= self.predicted - self.read
        sent, before = _warmth_after(self.sent, model, missed, rewritten), self.sent.warmth
        cushion = before.cushion + bill.direct_units * (1 + TOLERATED_LOSS) - bill.billed_units
        sent = structs.replace(sent, cushion=cushion, direct=before.direct + bill.direct_units)
        return _warmth_after(self.client, model, missed, rewritten), sent

    @cached_property
    def billed(self) -> Usage:
        """The input of the request as it was sent, without the provider's further passes."""
        is_reported = self.usage.fresh is not None and not self.usage.summed
        return self.usage if is_reported else self._modelled(self.sent.shape, self.read)

    def _modelled(self, shape: Shape, read: int) -> Usage:
        """Return the usage of a request that read so much. Where the reply's writes count as fresh, so do these."""
        if self.usage.fresh is None or self.reports_writes:
            return shape.usage(read)
        return Usage(shape.tokens, max(shape.tokens - read, 0), read)

    def bill(self, model: Model, at: float, find: FindModel | None = None) -> Bill:
        """Return the bill. Passes that the provider added cost the client's own request the same."""
        billed, usage = self.billed, self.usage
        direct = billed if self.direct_basis == "unchanged" else self._modelled(self.client.shape, self._direct_read())
        is_modelled = usage.fresh is None and not usage.passes
        whole = structs.replace(billed, output=usage.output, tiers=usage.tiers) if is_modelled else usage
        cost, model = cost_of(whole, model, at, find), model.at_tiers(usage.tiers)
        sent_units, client_units = units(billed, model.cache), units(direct, model.cache)
        sent_tokens, client_tokens = billed.input or 0, direct.input or 0
        paid, spared = model.dollars(sent_units, sent_tokens, at), model.dollars(client_units, client_tokens, at)
        saved = None if paid is None or spared is None or cost.input_usd is None else spared - paid
        recovered, rules = min(self.read, self.predicted) if self.renewed else 0, model.cache
        spared_units = recovered * (rules.write_price(lifetime_name(rules, self.sent.warmth.lifetime)) - rules.read)
        return Bill(
            billed_basis="estimated" if is_modelled else "reported",
            direct_basis=self.direct_basis,
            billed_tokens=cost.tokens,
            direct_tokens=cost.tokens + client_tokens - sent_tokens,
            saved_tokens=client_tokens - sent_tokens,
            billed_units=round(cost.units, 1),
            direct_units=round(cost.units + client_units - sent_units, 1),
            billed_usd=cost.input_usd,
            direct_usd=None if saved is None else (cost.input_usd or 0.0) + saved,
            saved_usd=saved,
            recovered_tokens=recovered,
            recovered_usd=model.dollars(spared_units, sent_tokens, at),
            output_usd=None if usage.output is None else cost.output_usd,
            predicted_read=self.predicted,
        )

    def surcharge(self, lost: int) -> float:
        """Return the cost of the first `lost` tokens after the hit, above reading them. Long lifetimes come first."""
        billed, rules = self.billed, self.sent.shape.rules
        by_lifetime = billed.written_by_lifetime
        parts = sorted(((rules.write_price(name), size) for name, size in by_lifetime.items()), reverse=True)
        parts += [(rules.write_price(), max((billed.written or 0) - sum(by_lifetime.values()), 0)), (1.0, lost)]
        extra = 0.0
        for price, size in parts:
            extra += min(size, lost) * (price - rules.read)
            lost -= min(size, lost)
        return extra

    def _direct_read(self) -> int:
        """Return the read forecast for the client's request, corrected by how that for the sent one fared."""
        client, sent = self.client, self.sent
        forecast, error = client.forecast, self.read - self.predicted
        if self._as_predicted:
            return min(max(self._corrected_forecast(error), 0), client.shape.tokens)
        if error < 0 and client.extends and not sent.extends:
            return forecast  # only pxcache reached back for an old entry, so its loss says nothing of the client's
        if error < 0:  # the provider lost entries, and would have lost the client's
            return min(forecast, self._in_client_tokens(self.read))
        # What the last request did not hold was written by one whose reply never came, or by another conversation.
        unseen = not client.earlier or self.read > sent.shared_tokens + sent.slack(sent.shared_tokens)
        reach = client.shape.tokens if unseen and not client.offset else client.shared_tokens
        if client.shape.rules.kind == "explicit":
            reach = min(reach, client.shape.sums[max(client.shape.writes, default=0)])
        return max(forecast, min(self._in_client_tokens(self.read), reach))

    def _corrected_forecast(self, error: int) -> int:
        """Return the client's read, given that the sent request's was as expected to within `error` tokens."""
        client, sent = self.client, self.sent
        if not client.hit:
            return client.forecast
        if self.counted_before and client.shape.rules.kind == "explicit":
            marks = (at for at, layer in enumerate(client.earlier, 1) if layer.marker is not None)
            if client.hit == max(marks, default=len(client.earlier)):
                return self.counted_before
        same_place = sent.hit and client.shape.layers[client.hit - 1].turn == sent.shape.layers[sent.hit - 1].turn
        return client.forecast + error if same_place else client.forecast

    def _in_client_tokens(self, read: int) -> int:
        """Return the length of the client's prefix that corresponds to `read` tokens of the sent one."""
        sent, client = self.sent.shape, self.client.shape
        at = bisect_right(sent.sums, read) - 1
        if at == 0:
            return read
        last = sent.layers[at - 1]
        same = sum((layer.turn, layer.origin) <= (last.turn, last.origin) for layer in client.layers)
        return min(client.sums[same] + read - sent.sums[at], client.tokens)


def _scale(client: Shape, sent: Shape, total: int, counted: Counted | None) -> None:
    """Stretch both estimates, so that the sent request comes to `total` tokens."""
    # What the estimate leaves unexplained, such as the provider's own preamble, is in both requests.
    # But if it is too high for what was sent, it is too high for what was left out.
    left_out = client.tokens - sent.tokens
    if total < sent.tokens and left_out > 0:
        left_out = left_out * total // sent.tokens
    client.scale_to(max(total + left_out, 1))
    sent.scale_to(total)
    if counted:
        client.scale_to(counted.whole, counted.cacheable)


def _with_lifetime(usage: Usage, sent: Shape) -> Usage:
    """Return the usage with the lifetime of its writes, if the reply names none and all markers ask for the same."""
    asked = set(sent.writes.values())
    if usage.written and not usage.written_by_lifetime and len(asked) == 1:
        return structs.replace(usage, written_by_lifetime=dict.fromkeys(asked, usage.written))
    return usage


def _warmth_after(side: Side, model: str, missed: bool, rewritten: bool) -> CacheState:
    entries = side.shape.left_behind(CacheState() if missed else side.warmth, side.now, side.hit)
    return CacheState(model, entries, side.warmth.outlived, missed, missed and (side.warmth.missed or not rewritten))
