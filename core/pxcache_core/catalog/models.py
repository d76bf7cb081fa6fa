"""The model table: prices, cache rules and image costs, looked up by host and model id."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, structs, to_builtins

from pxcache_core.catalog import tables
from pxcache_core.catalog.list_prices import Listing, find_listing
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.lru import Lru
from pxcache_core.prompt.updates import ChangeKind
from pxcache_core.prompt.usage import REGIONAL
from pxcache_core.typeset.style import Font, PageStyle

_Positive = Annotated[int, Meta(gt=0)]
_Ratio = Annotated[float, Meta(ge=0, le=1e6)]
_Lifetime = Annotated[str, Meta(pattern=r"^\d{1,4}[smh]$")]
_LIFETIME = re.compile(r"(\d{1,4})([smh])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}
_VENDOR = re.compile(r"^(?:.*/)?(?:(?:[\w-]+\.)?(?:anthropic|openai)\.)?")
# Bedrock's id for a model that is served within one part of the world. Gateways and agents' logs keep it as it is.
_REGIONAL_ID = re.compile(r"(?:.*/)?(?:[a-z]{2}|apac|us-gov)\.[a-z]+\.", re.IGNORECASE)
_BEDROCK = "bedrock-runtime.us-east-1.amazonaws.com"
_RELEASE = re.compile(
    r"(?:[-@]20\d\d-?\d\d-?\d\d|-v\d:\d|(?<=\d)-v\d|-latest|-preview|\[1m\]|:(?:beta|thinking|nitro|floor|online)){1,4}$"
)


class _Entry(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class CacheRules(_Entry, frozen=True):
    """How a provider's prompt cache works and what it costs, in multiples of the plain input price.

    An `explicit` cache keeps entries at markers, a `requests` cache where a request ended, an `automatic` one anywhere.
    """

    kind: Literal["explicit", "requests", "automatic"] = "automatic"
    read: _Ratio = 0.1
    write: dict[_Lifetime, _Ratio] = {}
    lifetime: _Lifetime = "1h"
    minimum: int = 0
    step: _Positive = 128  # a hit may fall this many tokens short with nothing wrong
    lifetime_published: bool = True  # if not, no money is spent on renewals unless the user asks
    breakpoints: bool = False  # a `requests` cache that also keeps entries at OpenAI's explicit markers

    def write_price(self, lifetime: str = "") -> float:
        """Return the price of writing an entry with this lifetime, or with the usual one."""
        return self.write.get(lifetime, self.write.get(self.lifetime, 1.0))

    def seconds(self, lifetime: str = "") -> int:
        """Return the length of a lifetime such as `5m`, or of the usual one."""
        found = _LIFETIME.fullmatch(lifetime)
        if not found:
            return self.seconds(self.lifetime)
        return int(found[1]) * _UNIT_SECONDS[found[2]]


class Vision(_Entry, frozen=True):
    """How a model takes images. One costs `base_tokens`, plus `patch_tokens` for each square of `patch` pixels."""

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
        self.style()  # raises for a page that cannot be drawn

    def style(
        self, *, columns: int = PageStyle.columns, reflow: bool = PageStyle.reflow, wrap: int = PageStyle.wrap
    ) -> PageStyle:
        return PageStyle(self.font, self.width, self.height, self.patch, columns, reflow, wrap)

    def tokens(self, sizes: Iterable[tuple[int, int]]) -> int:
        patches = (math.ceil(width / self.patch) * math.ceil(height / self.patch) for width, height in sizes)
        return sum(self.base_tokens + math.ceil(count * self.patch_tokens) for count in patches)


class Surcharge(_Entry, frozen=True):
    """A factor on the price, which applies when all of its conditions hold."""

    factor: _Ratio
    output_factor: _Ratio | None = None  # where output does not rise like input
    above: int = 0
    since: date = date.min
    weekday_hours: tuple[int, int] | None = None  # UTC

    def applies(self, tokens: int, at: float) -> bool:
        if tokens <= self.above:
            return False
        when = datetime.fromtimestamp(at, UTC)
        hours = self.weekday_hours
        in_hours = hours is None or (when.weekday() < 5 and hours[0] <= when.hour < hours[1])
        return in_hours and when.date() >= self.since

    @property
    def on_output(self) -> float:
        if self.output_factor is None:
            return self.factor
        return self.output_factor


class Host(_Entry, frozen=True):
    """What a provider or a gateway accepts, and how it names and bills its models."""

    trusts_model_id: bool = True  # false where a name may stand for some other model
    first_party: bool = False  # the maker's own API, which is known to keep to a request's limit on output
    takes_images: bool = True
    takes_new_fields: bool = True
    takes_changes: tuple[ChangeKind, ...] = ()  # to the head, as messages in mid-conversation
    chat_markers: bool = False  # takes cache_control in Chat Completions
    context_editing: bool = False
    strips_billing_line: bool = False
    aliases: dict[str, str] = {}
    subscription: bool = False  # its requests use a plan's quota, and are not billed by the token
    regional: tuple[str, ...] = ()  # patterns of the ids, as sent, that it serves at the regional tier
    cache_minimums: dict[str, int] = {}  # by bare model name, where the host's differs from the maker's
    max_request_bytes: _Positive | None = None  # of a body, where that is less than pxcache reads
    wildcard: str = ""  # a regular expression for what `*` may stand for in its name, where others can have names too

    def __post_init__(self) -> None:
        try:
            re.compile(self.wildcard)
        except re.error as error:
            raise ValueError(f"`wildcard` must be a regular expression: {error}") from None

    def admits(self, pattern: str, name: str) -> bool:
        """Return whether a name that matches this entry's pattern is really one of the host's."""
        if not self.wildcard:
            return True
        return re.fullmatch(f"(?:{self.wildcard})".join(map(re.escape, pattern.split("*"))), name) is not None


class Model(_Entry, frozen=True):
    """A model as one host serves it. `price` is in USD for a million input tokens, or None if it is unknown."""

    name: str = ""
    price: _Ratio | None = None
    output: _Ratio = 5.0  # the price of an output token, as a multiple of `price`
    surcharges: tuple[Surcharge, ...] = ()
    tiers: dict[str, _Ratio] = {}  # factors on every price, by service tier
    tokenizer: Annotated[float, Meta(gt=0, le=100)] = 1.0  # tokens for each o200k_base token, until usage says better
    window: _Positive = 200_000
    binds_thinking: bool = False
    takes_changes: dict[str, tuple[ChangeKind, ...]] = {}  # by the name of the wire format
    cache: CacheRules = CacheRules()
    vision: Vision | None = None
    host: Host = Host()

    def changes_in(self, wire: str) -> frozenset[ChangeKind]:
        """Return the changes to the head that the model and its host take as messages in this wire format."""
        return frozenset(self.takes_changes.get(wire, ())).intersection(self.host.takes_changes)

    def dollars(self, units: float, prompt_tokens: int, at: float) -> float | None:
        """Return the price of `units` plain input tokens, in a request of that size at that time."""
        if self.price is None:
            return None
        for extra in self.surcharges:
            if extra.applies(prompt_tokens, at):
                units *= extra.factor
        return units * self.price / 1e6

    def output_dollars(self, tokens: float, prompt_tokens: int, at: float) -> float | None:
        """Return the price of output tokens, in reply to a request of that size at that time."""
        if self.price is None:
            return None
        for extra in self.surcharges:
            if extra.applies(prompt_tokens, at):
                tokens *= extra.on_output
        return tokens * self.output * self.price / 1e6

    def is_too_large(self, tokens: int, body_bytes: int) -> bool:
        """Return whether the provider refuses a request of this size."""
        return tokens > self.window or body_bytes > (self.host.max_request_bytes or math.inf)

    def at_tiers(self, tiers: tuple[str, ...]) -> "Model":
        """Return the model as priced at these service tiers. One that is applied twice counts once."""
        if not tiers or self.price is None or self.tiers.keys().isdisjoint(tiers):
            return self
        price = self.price * math.prod(factor for name, factor in self.tiers.items() if name in tiers)
        unused = {name: factor for name, factor in self.tiers.items() if name not in tiers}
        return structs.replace(self, price=price, tiers=unused)

    def with_lifetime(self, lifetime: str) -> "Model":
        """Return the model as it caches for a request that sets another lifetime than the usual one."""
        if not _LIFETIME.fullmatch(lifetime):
            return self
        write = self.cache.write | {lifetime: self.cache.write_price(lifetime)}
        return structs.replace(self, cache=structs.replace(self.cache, lifetime=lifetime, write=write))


_UNLISTED_HOST = Host(trusts_model_id=False, context_editing=True, takes_changes=get_args(ChangeKind))
_UNLISTED_MODEL = Model(cache=CacheRules(lifetime_published=False))
# Gateways serve today's models under old names such as `gpt-4`, whose small window would seem full at once.
_LEAST_UNTRUSTED_WINDOW = 128_000


class ModelTable:
    """The models and hosts of models.toml, with the user's `overrides` merged over them. Raises TableError."""

    def __init__(self, overrides: str = "") -> None:
        table = tables.load("models.toml", overrides)
        entries = _by_plain_id(tables.typed_entries(table["models"], Json, "models"))
        whole = {name: _with_lifetime(_with_font(_inherit(entries, name))) for name in entries}
        self._models = tables.typed_entries(whole, Model, "models")
        self._overrides = _users_fields(entries, overrides)
        hosts = tables.typed_entries(table["hosts"], Host, "hosts")
        self._hosts = {name.lower(): host for name, host in hosts.items()}
        self._found_hosts: Lru[str, Host] = Lru(256)
        self._found_models: Lru[tuple[str, str], Model] = Lru(256)

    def knows_host(self, host: str) -> bool:
        return self._host(host.lower()) is not _UNLISTED_HOST

    def find(self, host: str, model_id: str) -> Model:
        """Return a model as this host serves it. The first call for one that the table does not price is slow."""
        model = self._found_models.get((host, model_id))
        if model is None:
            model = self._look_up(host.lower(), model_id)
            self._found_models.put((host, model_id), model)
        return model

    def _host(self, name: str) -> Host:
        host = self._found_hosts.get(name)
        if host is None:
            admitted = (pattern for pattern, entry in self._hosts.items() if entry.admits(pattern, name))
            host = self._hosts.get(_best_match(admitted, name) or "", _UNLISTED_HOST)
            self._found_hosts.put(name, host)
        return host

    def _look_up(self, host_name: str, model_id: str) -> Model:
        host = self._host(host_name)
        aliases = {plain_id(alias): plain_id(real) for alias, real in host.aliases.items()}
        real_name = aliases.get(_best_match(aliases, plain_id(model_id)) or "")
        name = real_name or plain_id(model_id)
        entry = _best_match(self._models, name) or ""
        model = self._models.get(entry, _UNLISTED_MODEL)
        has_regional_id = bool(_REGIONAL_ID.match(model_id))
        if model.price is None and name:
            seller = _BEDROCK if has_regional_id else host_name
            model = self._with_listing(model, seller, real_name or model_id, self._overrides.get(entry, {}))
        model = structs.replace(model, name=name, host=host)
        if not host.takes_images:
            model = structs.replace(model, vision=None)
        if name in host.cache_minimums:
            model = structs.replace(model, cache=structs.replace(model.cache, minimum=host.cache_minimums[name]))
        if has_regional_id or _best_match(host.regional, model_id.lower().rpartition("/")[2]):
            model = model.at_tiers((REGIONAL,))
        return model

    def _with_listing(self, model: Model, host: str, model_id: str, overrides: Json) -> Model:
        """Return the model with the prices and the context window that genai-prices lists for it, if it does.

        That package also knows the other names of a model. Such a name gets the rules of the model's own entry.
        """
        sent = model_id.lower()
        bare = _RELEASE.sub("", _VENDOR.sub("", sent))
        listing = find_listing(host, [sent, _VENDOR.sub("", sent), bare], model.cache.lifetime)
        if listing is None:
            return model
        usual = self._models.get(_best_match(self._models, plain_id(listing.id)) or "")
        if usual and usual.price is not None:
            listed = _as_other_name(model, usual, listing)
        else:
            listed = listing.prices | {"window": _listed_window(model, listing, self._host(host))}
        fields = tables.merge(tables.merge(to_builtins(model), to_builtins(listed)), overrides)
        return structs.replace(tables.typed(fields | {"vision": None}, Model, model_id), vision=model.vision)


def _by_plain_id(written: dict[str, Json]) -> dict[str, Json]:
    """Return the table's entries by their bare names. Entries for several spellings of one id are merged.

    A user's new entry inherits from the one that its id matched without it. If it began from nothing, it would forget,
    for one, that the model binds its thinking.
    """
    shipped = tables.load("models.toml")["models"]
    names = list(map(plain_id, written))
    entries: dict[str, Json] = {}
    for name, entry in zip(names, written.values(), strict=True):
        if name not in entries and name not in shipped:
            family = _best_match((other for other in names if other != name), name)
            if family:
                entries[name] = {"like": family}
        entries[name] = tables.merge(entries.get(name, {}), entry)
    return entries


def _users_fields(entries: dict[str, Json], overrides: str) -> dict[str, Json]:
    """Return the fields that the user has set on each entry or on its ancestors. They stand above any listed price."""
    written = {plain_id(name): entry for name, entry in tables.parse(overrides).get("models", {}).items()}
    own = {name: dict(written.get(name, {})) for name in entries}
    for name, entry in entries.items():
        if "like" in entry:
            own[name]["like"] = entry["like"]
    return {name: _inherit(own, name) for name in entries}


def _as_other_name(model: Model, usual: Model, listing: Listing) -> Json:
    """Return the fields that `model` takes from `usual`, the table's entry for the same model under its usual name."""
    fields = {
        "cache": to_builtins(usual.cache),
        "window": usual.window,
        "tokenizer": usual.tokenizer,
        "takes_changes": usual.takes_changes,
        # The package may take a newer model for an older one with a similar name, and a refusal costs more.
        "binds_thinking": usual.binds_thinking or model.binds_thinking,
    }
    if listing.is_hosts_own:
        return tables.merge(fields, listing.prices)
    return {name: getattr(usual, name) for name in listing.prices} | fields  # these follow the user's own prices


def _listed_window(model: Model, listing: Listing, host: Host) -> int:
    if listing.window is None:
        return model.window
    if host.trusts_model_id:
        return listing.window
    return max(listing.window, _LEAST_UNTRUSTED_WINDOW)


def plain_id(model_id: str) -> str:
    """Return the model's bare name: `claude-sonnet-4-5` for `us.anthropic.claude-sonnet-4-5-20250929-v1:0`."""
    return _RELEASE.sub("", _VENDOR.sub("", model_id.lower())).replace(".", "-")


def _best_match(patterns: Iterable[str], name: str) -> str | None:
    """Return the pattern that fits a name best: an exact one, or else the longest."""
    matching = (pattern for pattern in patterns if fnmatchcase(name, pattern))
    return max(matching, key=lambda pattern: (pattern == name, "*" not in pattern, len(pattern)), default=None)


def _with_font(entry: Json) -> Json:
    """Give large type to a model that names no font, unless it is published that it reads small type."""
    vision = entry.get("vision")
    if isinstance(vision, dict) and not vision.get("reading_published"):
        return entry | {"vision": {"font": "14px"} | vision}
    return entry


def _with_lifetime(entry: Json) -> Json:
    """Mark the default lifetime as a guess, so that an entry which names none gets no planned renewals."""
    cache = entry.get("cache", {})
    if isinstance(cache, dict) and "lifetime" not in cache:
        return entry | {"cache": {"lifetime_published": False} | cache}
    return entry


def _inherit(entries: dict[str, Json], name: str, heirs: tuple[str, ...] = ()) -> Json:
    """Return an entry merged over the one that its `like` names, and so on up. `heirs` led here, to find loops."""
    if name not in entries or name in heirs:
        raise tables.TableError(f"models.{heirs[-1]}: `like` must name another entry and form no loop, not {name!r}")
    own = dict(entries[name])
    if "like" in own:
        own = tables.merge(_inherit(entries, plain_id(str(own.pop("like"))), (*heirs, name)), own)
    if own.get("vision") is False:  # TOML has no null
        del own["vision"]
    return own
