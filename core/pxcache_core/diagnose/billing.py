"""What was billed, against what the client's own request would have been, with its own cache hits."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct, structs

from pxcache_core.cache.model import Shape, Warmth, units
from pxcache_core.diagnose.branches import Branch
from pxcache_core.layers import Layer, shared_length, static_length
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
    earlier: list[Layer]
    warmth: Warmth
    now: float

    @cached_property
    def shared(self) -> int:
        return shared_length(self.earlier, self.shape.layers)

    @property
    def hit(self) -> int:
        return self.shape.hit(self.warmth, self.now, self.shared)

    def warmth_after(self, model: str, *, missed: bool = False, rewritten: bool = False) -> Warmth:
        before = Warmth() if missed else self.warmth
        distrusted = missed and (self.warmth.missed or not rewritten)
        entries = self.shape.left_behind(before, self.now, self.hit)
        return Warmth(model, entries, self.warmth.outlived, missed, distrusted)


@dataclass
class Account:
    """Both sides of one request. Their shapes are scaled so that the sent one adds up to the reported input."""

    client: Side
    sent: Side
    usage: Usage
    direct_basis: str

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
    ) -> "Account":
        """`voided` says that a changed model or setting has cut the request off from its history."""
        total = usage.input or sent.tokens
        # What the estimate leaves unexplained, such as the provider's own preamble, is in both requests.
        client.scale_to(max(total + client.tokens - sent.tokens, 1))
        sent.scale_to(total)
        if counted:
            client.scale_to(counted.whole, counted.cacheable)
        basis = "unchanged" if not changed else "counted" if counted else "estimated"
        if branch is None:
            return cls(Side(client, [], Warmth(), now), Side(sent, [], Warmth(), now), usage, basis)
        warmths = (Warmth(), Warmth()) if voided else (branch.client_warmth, branch.sent_warmth)
        account = cls(
            Side(client, branch.client, warmths[0], now), Side(sent, branch.sent, warmths[1], now), usage, basis
        )
        # Other conversations keep the head warm, so only a read beyond it shows that an entry outlived its time.
        head = sent.sums[static_length(sent.layers)]
        if not voided and now > branch.sent_warmth.expires and (usage.read or 0) > head + account.slack(head):
            for side in (account.client, account.sent):
                side.warmth = structs.replace(side.warmth, outlived=now - branch.at)
        return account

    def slack(self, tokens: int) -> float:
        return self.sent.shape.rules.step + _ESTIMATE_ERROR * tokens

    @cached_property
    def predicted(self) -> int:
        return self.sent.shape.sums[self.sent.hit]

    @property
    def read(self) -> int:
        return self.predicted if self.usage.read is None else self.usage.read

    @property
    def missed_prediction(self) -> bool:
        return self.read < self.predicted - self.slack(self.predicted) and self.read < self.predicted / 2

    def bill(self, model: Model, at: float) -> Bill:
        reported = self.usage.fresh is not None
        billed = self.usage if reported else self.sent.shape.usage(self.read)
        direct = billed if self.direct_basis == "unchanged" else self.client.shape.usage(self._direct_read())
        tokens = billed.input or 0, direct.input or 0
        cost = units(billed, model.cache), units(direct, model.cache)
        paid, spared = (model.dollars(amount, size, at) for amount, size in zip(cost, tokens, strict=True))
        saved = None if paid is None or spared is None else spared - paid
        basis = "reported" if reported else "estimated"
        rounded = (round(amount, 1) for amount in cost)
        return Bill(
            basis, self.direct_basis, *tokens, tokens[1] - tokens[0], next(rounded), next(rounded), paid, spared, saved
        )

    def _direct_read(self) -> int:
        """The model's forecast for the client's request, corrected by how the forecast for the sent one fared."""
        client, sent = self.client, self.sent
        hit, sent_hit = client.hit, sent.hit
        forecast, error = client.shape.sums[hit], self.read - self.predicted
        if abs(error) <= self.slack(self.predicted):
            same_place = hit and sent_hit and client.shape.layers[hit - 1].turn == sent.shape.layers[sent_hit - 1].turn
            return min(max(forecast + error, 0), client.shape.tokens) if same_place else forecast
        if error < 0:  # the provider lost entries, and would have lost the client's
            return min(forecast, self._in_client_tokens(self.read))
        reach = client.shared if client.earlier else len(client.shape.layers)
        if client.shape.rules.kind == "explicit":
            reach = min(reach, max(client.shape.writes, default=0))
        return max(forecast, min(self._in_client_tokens(self.read), client.shape.sums[reach]))

    def _in_client_tokens(self, read: int) -> int:
        """The length of the client's prefix that corresponds to `read` tokens of the sent one."""
        sent, client = self.sent.shape, self.client.shape
        at = bisect_right(sent.sums, read) - 1
        if at == 0:
            return read
        same = bisect_right([layer.origin for layer in client.layers], sent.layers[at - 1].origin)
        return min(client.sums[same] + read - sent.sums[at], client.tokens)
