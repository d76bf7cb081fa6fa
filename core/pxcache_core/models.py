"""The model table: prices, cache rules and image costs, looked up by host and model id."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from pxcache_core import tables
from pxcache_core.jsonio import Json
from pxcache_core.lru import Lru
from pxcache_core.typeset.style import Font, PageStyle

_Positive = Annotated[int, Meta(gt=0)]
_Ratio = Annotated[float, Meta(ge=0, le=1e6)]
_Lifetime = Annotated[str, Meta(pattern=r"^\d{1,4}[smh]$")]
_LIFETIME = re.compile(r"(\d{1,4})([smh])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}
_VENDOR = re.compile(r"^(?:.*/)?(?:(?:[\w-]+\.)?(?:anthropic|openai)\.)?")
_RELEASE = re.compile(
    r"(?:[-@]20\d\d-?\d\d-?\d\d|-v\d:\d|(?<=\d)-v\d|-latest|-preview|\[1m\]|:(?:beta|thinking|nitro|floor|online)){1,4}$"
)


class _Entry(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class CacheRules(_Entry, frozen=True):
    """Prices are multiples of the plain input price.

    An `explicit` cache keeps entries at markers, a `requests` cache where a request ended, an `automatic` one anywhere.
    """

    kind: Literal["explicit", "requests", "automatic"] = "automatic"
    read: _Ratio = 0.1
    write: dict[_Lifetime, _Ratio] = {}
    lifetime: _Lifetime = "1h"
    minimum: int = 0
    step: _Positive = 128  # a hit may fall this many tokens short with nothing wrong

    def write_price(self, lifetime: str = "") -> float:
        return self.write.get(lifetime, self.write.get(self.lifetime, 1.0))

    def seconds(self, lifetime: str = "") -> int:
        found = _LIFETIME.fullmatch(lifetime)
        return int(found[1]) * _UNIT_SECONDS[found[2]] if found else self.seconds(self.lifetime)


class Vision(_Entry, frozen=True):
    """An image costs `base_tokens`, plus `patch_tokens` for each square of `patch` pixels."""

    font: Font = "5x8"
    reading_published: bool = False
    width: _Positive = 1568
    height: _Positive = 728
    patch: _Positive = 1
    patch_tokens: _Ratio = 1.0
    base_tokens: int = 0
    in_results: bool = True
    max_images: int = 100
    max_bytes: int = 18 * 2**20
    max_side: int = 2000  # holds once a request has more than `few_images`
    few_images: int = 20

    def __post_init__(self) -> None:
        self.style()

    def style(
        self, *, columns: int = PageStyle.columns, reflow: bool = PageStyle.reflow, wrap: int = PageStyle.wrap
    ) -> PageStyle:
        return PageStyle(self.font, self.width, self.height, self.patch, columns, reflow, wrap)

    def tokens(self, sizes: Iterable[tuple[int, int]]) -> int:
        patches = (math.ceil(width / self.patch) * math.ceil(height / self.patch) for width, height in sizes)
        return sum(self.base_tokens + math.ceil(count * self.patch_tokens) for count in patches)


class Surcharge(_Entry, frozen=True):
    """Multiplies the price when all of its conditions hold."""

    factor: _Ratio
    above: int = 0
    since: date = date.min
    weekday_hours: tuple[int, int] | None = None  # UTC

    def applies(self, tokens: int, when: datetime) -> bool:
        hours = self.weekday_hours
        in_hours = hours is None or (when.weekday() < 5 and hours[0] <= when.hour < hours[1])
        return in_hours and tokens > self.above and when.date() >= self.since


class Host(_Entry, frozen=True):
    trusts_model_id: bool = True  # false where a name may stand for some other model
    takes_images: bool = True
    takes_new_fields: bool = True
    chat_markers: bool = False  # takes cache_control in Chat Completions
    context_editing: bool = False
    strips_billing_line: bool = False
    aliases: dict[str, str] = {}


class Model(_Entry, frozen=True):
    name: str = ""
    price: _Ratio | None = None
    surcharges: tuple[Surcharge, ...] = ()
    tokenizer: Annotated[float, Meta(gt=0, le=100)] = 1.0  # tokens for each o200k_base token, until usage says better
    window: _Positive = 200_000
    binds_thinking: bool = False
    cache: CacheRules = CacheRules()
    vision: Vision | None = None
    host: Host = Host()

    def dollars(self, units: float, prompt_tokens: int, at: float) -> float | None:
        """The price of `units` plain input tokens, in a request of that size at that time."""
        if self.price is None:
            return None
        when = datetime.fromtimestamp(at, UTC)
        factor = math.prod(extra.factor for extra in self.surcharges if extra.applies(prompt_tokens, when))
        return units * self.price * factor / 1e6


_UNLISTED_HOST = Host(trusts_model_id=False, context_editing=True)


class ModelTable:
    def __init__(self, overrides: str = "") -> None:
        table = tables.load("models.toml", overrides)
        shipped = tables.load("models.toml")["models"]
        entries: dict[str, Json] = {}
        for name, entry in tables.typed_entries(table["models"], Json, "models").items():
            # A user's new entry changes what its id meant so far. From nothing, it would forget that thinking is bound.
            name = plain_id(name)
            others = (other for other in map(plain_id, table["models"]) if other != name)
            family = None if name in shipped else _best_match(others, name)
            entries[name] = tables.merge(entries.get(name, {"like": family} if family else {}), entry)
        self._models = {name: tables.typed(_inherit(entries, name), Model, f"models.{name}") for name in entries}
        hosts = tables.typed_entries(table["hosts"], Host, "hosts")
        self._hosts = {name.lower(): host for name, host in hosts.items()}
        self._found: Lru[tuple[str, str], Model] = Lru(256)

    def knows_host(self, host: str) -> bool:
        return _best_match(self._hosts, host.lower()) is not None

    def find(self, host: str, model_id: str) -> Model:
        if model := self._found.get((host, model_id)):
            return model
        rules = self._hosts.get(_best_match(self._hosts, host.lower()) or "", _UNLISTED_HOST)
        name, aliases = plain_id(model_id), {plain_id(alias): plain_id(real) for alias, real in rules.aliases.items()}
        name = aliases.get(_best_match(aliases, name) or "", name)
        model = self._models.get(_best_match(self._models, name) or "", Model())
        model = structs.replace(model, name=name, host=rules, vision=model.vision if rules.takes_images else None)
        self._found.put((host, model_id), model)
        return model


def plain_id(model_id: str) -> str:
    """`us.anthropic.claude-sonnet-4-5-20250929-v1:0` is `claude-sonnet-4-5`."""
    return _RELEASE.sub("", _VENDOR.sub("", model_id.lower())).replace(".", "-")


def _best_match(patterns: Iterable[str], name: str) -> str | None:
    matching = (pattern for pattern in patterns if fnmatchcase(name, pattern))
    return max(matching, key=lambda pattern: (pattern == name, "*" not in pattern, len(pattern)), default=None)


def _inherit(entries: dict[str, Json], name: str, heirs: tuple[str, ...] = ()) -> Json:
    if name not in entries or name in heirs:
        raise tables.TableError(f"models.{heirs[-1]}: `like` must name another entry and form no loop, not {name!r}")
    own = dict(entries[name])
    if "like" in own:
        own = tables.merge(_inherit(entries, plain_id(str(own.pop("like"))), (*heirs, name)), own)
    if own.get("vision") is False:  # TOML has no null
        del own["vision"]
    return own
