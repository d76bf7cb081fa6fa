"""Prices and context windows from the genai-prices package, for the models that the model table does not price.

The package holds its data and downloads nothing. It is slow and large to load, so that waits for such a model.
"""

import re
from datetime import UTC, datetime, time
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import REGIONAL

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

TABLE_DATE = datetime(2026, 12, 23, 12, tzinfo=UTC)  # the model table's prices are those of this day


class Listing(NamedTuple):
    """What the package says of one model."""

    id: str  # the model's usual id, of which the one asked for may be a variant
    prices: Json  # as fields of an entry in the model table
    is_hosts_own: bool  # and not merely that of the model's maker
    window: int | None


def find_listing(host: str, ids: list[str], lifetime: str) -> Listing | None:
    """Return the host's price for the first of these spellings that it lists, or else that of the model's maker.

    `lifetime` names the entries whose write price is the usual one.
    """
    from genai_prices.data import providers

    sellers = [one for one in providers if re.match(one.api_pattern, f"https://{host}/")]
    offers = [(one, name, not one.model_match) for one in sellers for name in ids]
    # A tag, as in `deepseek-r1:8b`, names a local copy or a free route, to which the maker's price does not apply.
    if ":" not in ids[-1]:
        for name in ids:
            makers = [one for one in providers if one.model_match and one.model_match.is_match(name)]
            offers += [(maker, name, False) for maker in makers]
    for provider, name, is_reseller in offers:
        model = provider.find_model(name, all_providers=providers)
        if model and _base(model.get_prices(TABLE_DATE).input_mtok):
            return Listing(model.id, _as_entry(model, lifetime), is_reseller, model.context_window)
    return None


def _as_entry(model: "ModelInfo", lifetime: str) -> Json:
    prices = model.get_prices(TABLE_DATE)
    price = _base(prices.input_mtok)
    cache: Json = {"read": round(_base(prices.cache_read_mtok) / price, 9) or 1.0}
    written = _base(prices.cache_write_mtok)
    if written:
        cache["write"] = {lifetime: max(written / price, 1.0)}  # a lower figure is a fee for storage
    entry = {"price": price, "output": _base(prices.output_mtok) / price, "cache": cache}
    tiers = _tiers(model, price)
    if model.id.startswith("regional."):  # Bedrock lists that tier as a model, whose price includes it
        tiers[REGIONAL] = 1.0
    return entry | {"surcharges": [*_long_context(prices), *_later_changes(model)], "tiers": tiers}


def _long_context(prices: "ModelPrice") -> list[Json]:
    """Return a surcharge for each size of request above which the price changes."""

    def factor(price: Any, start: int) -> float:
        if not _above(price, start):
            return 1.0
        return _above(price, start + 1) / _above(price, start)

    starts = (tier.start for tier in getattr(prices.input_mtok, "tiers", ()))
    return [
        {"above": at, "factor": factor(prices.input_mtok, at), "output_factor": factor(prices.output_mtok, at)}
        for at in starts
    ]


def _later_changes(model: "ModelInfo") -> list[Json]:
    """Return a surcharge for each change of price that is announced for after the table's date."""
    if not isinstance(model.prices, list):
        return []
    starts = (getattr(one.constraint, "start_date", None) for one in model.prices)
    days = sorted(day for day in starts if day and day > TABLE_DATE.date())
    prices = [model.get_prices(datetime.combine(day, time(12), UTC)) for day in (TABLE_DATE.date(), *days)]
    return [
        {
            "since": day,
            "factor": _base(new.input_mtok) / (_base(old.input_mtok) or 1),
            "output_factor": _base(new.output_mtok) / (_base(old.output_mtok) or 1),
        }
        for day, (old, new) in zip(days, pairwise(prices), strict=True)
    ]


def _tiers(model: "ModelInfo", price: float) -> dict[str, float]:
    """Return the factor on `price` for each service tier."""
    variants = getattr(model, "price_variants", None) or ()  # the releases that install with mitmproxy 11 have none
    conditions = (variant.when for variant in variants if variant.when.keys() <= {"service_tier", "speed"})
    return {
        name: _base(model.get_prices(TABLE_DATE, when).input_mtok) / price
        for when in conditions
        for name in when.values()
    }


def _base(price: Any) -> float:
    return _above(price, 0)


def _above(price: Any, tokens: int) -> float:
    """Return a price, which may be missing or depend on the request's size, for a request of that many tokens."""
    reached = [tier.price for tier in getattr(price, "tiers", ()) if tokens > tier.start]
    if reached:
        return float(reached[-1])
    return float(getattr(price, "base", price) or 0)
