"""What was billed, against what the client's own request would have been, with its own cache hits."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct, structs

from pxcache_core.cache.model import TOLERATED_LOSS, Shape, Warmth, units
from pxcache_core.diagnose.branches import Branch
from pxcache_core.layers import Layer, same_layers, shared_length, static_length
from pxcache_core.models import Model
from pxcache_core.usage import Usage

_ESTIMATE_ERROR = 0.1


class Bill(Struct, frozen=True):
    """Input only. Units are plain input tokens, weighted by cache price; dollars are null for an unpriced model."""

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


@dataclass(frozen=True)
class Counted:
    """The provider's own count of the client's request, and of its part up to the last cache marker."""

    whole: int
    cacheable: int


@dataclass
class Side:
    """The client's request or the one sent, against its own history in the cache."""

    shape: Shape
    earlier: Sequence[Layer]
    warmth: Warmth
    now: float
    offset: int = 0  # the characters that it still shares of the first layer that changed

    @cached_property
    def shared(self) -> int:
        return shared_length(self.earlier, self.shape.layers)

    @cached_property
    def hit(self) -> int:
        return self.shape.hit(self.warmth, self.now, self.shared)

    @property
    def shared_tokens(self) -> int:
        sums, at = self.shape.sums, self.shared
        if not self.offset or at == len(self.shape.layers):
            return sums[at]
        return sums[at] + (sums[at + 1] - sums[at]) * self.offset // max(self.shape.layers[at].chars, 1)

    @cached_property
    def forecast(self) -> int:
        """The tokens that it would read. An automatic cache reads on into a changed layer, up to the change."""
        rules = self.shape.rules
        if rules.kind == "automatic" and self.now <= self.warmth.expires and self.shared_tokens >= rules.minimum:
            return self.shared_tokens
        return self.shape.sums[self.hit]

    def warmth_after(
        self, model: str, *, missed: bool = False, rewritten: bool = False, bill: Bill | None = None
    ) -> Warmth:
        before = Warmth() if missed else self.warmth
        distrusted = missed and (self.warmth.missed or not rewritten)
        entries = self.shape.left_behind(before, self.now, self.hit)
        cushion = self.warmth.cushion + (bill.direct_units * (1 + TOLERATED_LOSS) - bill.billed_units if bill else 0)
        return Warmth(model, entries, self.warmth.outlived, missed, distrusted, cushion)


@dataclass
class Account:
    """Both sides of one request. Their shapes are scaled so that the sent one adds up to the reported input."""

    client: Side
    sent: Side
    usage: Usage
    direct_basis: str
    reported_before: int | None = None  # the input tokens of the previous request, if this one should read them all
    counted_before: int | None = None  # what the client's previous request left in the cache

    @classmethod
    def of(
        cls,
        client: Shape,
        sent: Shape,
        branch: Branch | None,
        usage: Usage,
        now: float,
        *,
        voided: bool,
        changed: bool,
        counted: Counted | None,
        offset: int = 0,
    ) -> "Account":
        """`voided` says that a changed model or setting has cut the request off from its history.

        `offset` is that of the break in the client's request.
        """
        total = usage.input or sent.tokens
        # What the estimate leaves unexplained, such as the provider's own preamble, is in both requests.
        # But if it is too high for what was sent, it is too high for what was left out.
        left_out = client.tokens - sent.tokens
        if total < sent.tokens and left_out > 0:
            left_out = left_out * total // sent.tokens
        client.scale_to(max(total + left_out, 1))
        sent.scale_to(total)
        if counted:
            client.scale_to(counted.whole, counted.cacheable)
        kept_alive = branch is not None and branch.client_warmth.expires < now <= branch.sent_warmth.expires
        basis = "unchanged" if not (changed or kept_alive) else "counted" if counted else "estimated"
        if branch is None:
            return cls(Side(client, [], Warmth(), now), Side(sent, [], Warmth(), now), usage, basis)
        warmths = [Warmth(), Warmth()] if voided else [branch.client_warmth, branch.sent_warmth]
        # Other conversations keep the head warm, so only a read beyond it shows that an entry outlived its time.
        head = sent.sums[static_length(sent.layers)]
        if not voided and now > branch.sent_warmth.expires and (usage.read or 0) > head + _slack(sent, head):
            warmths = [structs.replace(warmth, outlived=now - branch.at) for warmth in warmths]
        own = Side(client, branch.client, warmths[0], now, offset)
        out = Side(sent, branch.sent, warmths[1], now)
        if offset and same_layers(client.layers[own.shared :][:1], sent.layers[out.shared :][:1]):
            out.offset = offset
        reported = branch.reported if out.hit == len(branch.sent) else None
        return cls(own, out, usage, basis, reported, branch.counted if counted else None)

    def slack(self, tokens: int) -> float:
        """How far a read of about `tokens` may be from its forecast with nothing wrong."""
        return _slack(self.sent.shape, tokens)

    @property
    def predicted(self) -> int:
        return self.sent.forecast

    @property
    def read(self) -> int:
        return self.predicted if self.usage.read is None else self.usage.read

    @property
    def _as_predicted(self) -> bool:
        """Estimates go astray where the provider counts what the request does not show, such as sealed reasoning."""
        expected = (self.predicted, self.reported_before or self.predicted)
        return any(abs(self.read - tokens) <= self.slack(tokens) for tokens in expected)

    @property
    def missed_prediction(self) -> bool:
        return not self._as_predicted and self.read < self.predicted / 2

    @cached_property
    def billed(self) -> Usage:
        return self.sent.shape.usage(self.read) if self.usage.fresh is None else self.usage

    def bill(self, model: Model, at: float) -> Bill:
        billed = self.billed
        direct = billed if self.direct_basis == "unchanged" else self.client.shape.usage(self._direct_read())
        billed_tokens, direct_tokens = billed.input or 0, direct.input or 0
        billed_units, direct_units = units(billed, model.cache), units(direct, model.cache)
        paid, spared = model.dollars(billed_units, billed_tokens, at), model.dollars(direct_units, direct_tokens, at)
        return Bill(
            billed_basis="estimated" if self.usage.fresh is None else "reported",
            direct_basis=self.direct_basis,
            billed_tokens=billed_tokens,
            direct_tokens=direct_tokens,
            saved_tokens=direct_tokens - billed_tokens,
            billed_units=round(billed_units, 1),
            direct_units=round(direct_units, 1),
            billed_usd=paid,
            direct_usd=spared,
            saved_usd=None if paid is None or spared is None else spared - paid,
        )

    def surcharge(self, lost: int) -> float:
        """What the first `lost` tokens after the hit cost, over reading them. Longer lifetimes are written first."""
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
        """The model's forecast for the client's request, corrected by how the forecast for the sent one fared."""
        client, sent = self.client, self.sent
        forecast, error = client.forecast, self.read - self.predicted
        if self._as_predicted:
            return min(max(self._corrected_forecast(error), 0), client.shape.tokens)
        if error < 0 and sent.shared < len(sent.earlier) and client.shared == len(client.earlier):
            return forecast  # only pxcache reached back for an old entry, so its loss says nothing of the client's
        if error < 0:  # the provider lost entries, and would have lost the client's
            return min(forecast, self._in_client_tokens(self.read))
        # What the last request did not hold was written by one whose reply never came, or by another conversation.
        unseen = not client.earlier or self.read > sent.shared_tokens + self.slack(sent.shared_tokens)
        reach = client.shape.tokens if unseen and not client.offset else client.shared_tokens
        if client.shape.rules.kind == "explicit":
            reach = min(reach, client.shape.sums[max(client.shape.writes, default=0)])
        return max(forecast, min(self._in_client_tokens(self.read), reach))

    def _corrected_forecast(self, error: int) -> int:
        """The client's read, given that the sent request's was as expected to within `error` tokens."""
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
        """The length of the client's prefix that corresponds to `read` tokens of the sent one."""
        sent, client = self.sent.shape, self.client.shape
        at = bisect_right(sent.sums, read) - 1
        if at == 0:
            return read
        last = sent.layers[at - 1]
        same = sum((layer.turn, layer.origin) <= (last.turn, last.origin) for layer in client.layers)
        return min(client.sums[same] + read - sent.sums[at], client.tokens)


def _slack(shape: Shape, tokens: int) -> float:
    return shape.rules.step + _ESTIMATE_ERROR * tokens
