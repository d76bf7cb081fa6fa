"""Reads mitmproxy's values of the options into a `Config`, and checks them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import Field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mitmproxy.optmanager import OptManager

from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.hosts import HostPattern
from pxcache_addon.proxy.options.config import OWN_OPTIONS, Config, networks
from pxcache_addon.proxy.options.declaring import AUTO, PREFIX, SWITCH_CHOICES, TEXTS
from pxcache_addon.workspace.context_pack import RecentPack
from pxcache_addon.workspace.files import UnreadableFile
from pxcache_core.pipeline.settings import OPTIONS, PROFILES, Settings
from pxcache_core.prompt.bad_input import BadInput
from pxcache_core.steps.context_pack import PackOptions

_SWITCH = {"on": True, "off": False, "true": True, "false": False}
_HEADER_NAME = re.compile(r"[a-z0-9_-]*", re.IGNORECASE)
_TAKEN_HEADERS = ("authorization", "proxy-authorization", "x-api-key", "x-goog-api-key", "api-key", "cookie", "host")


def read(options: OptManager, earlier: Config | None = None) -> Config:
    """Return the checked options. Raises BadInput, naming the option and its allowed values."""
    try:
        own = {option.name: _own_value(option, getattr(options, PREFIX + option.name)) for option in OWN_OPTIONS}
        chosen = {option.name: _setting(option, getattr(options, PREFIX + option.name)) for option in OPTIONS}
        changes = {name: value for name, value in chosen.items() if value is not None}
        has_tenants = bool(own["tenant_header"] or (own["tenants"] and getattr(options, "proxyauth", None)))
        config = Config(**own, has_tenants=has_tenants)
        _check_access(config)
        if config.otel and not _has_otel():
            raise BadInput('otel needs the extra otel: pip install ".[otel]" in a checkout of pxcache')
        settings_of = partial(_settings, config, earlier, options.pxcache_profile, changes)
        named = {*_by_tenant(config, "tenant_profiles"), *_by_tenant(config, "tenant_context_packs")}
        return replace(config, settings=settings_of(""), tenant_settings={name: settings_of(name) for name in named})
    except ValueError as error:
        raise BadInput(f"{PREFIX}{error}") from None


def _has_otel() -> bool:
    try:
        return find_spec("opentelemetry.exporter.otlp.proto.http") is not None
    except ModuleNotFoundError:
        return False


def _check_access(config: Config) -> None:
    if config.aws_resign and config.allow_remote:
        raise BadInput("aws_resign signs with your own AWS credentials, so it cannot be on with pxcache_allow_remote")
    for host in config.hosts:
        HostPattern.parse(host)
    for host in config.relay_hosts:
        try:
            HostPattern.parse(host)
        except ValueError as error:
            raise BadInput(f"relay_{error}") from None
    networks("front_ends", config.front_ends)
    networks("scrapers", config.scrapers)
    if not _HEADER_NAME.fullmatch(header := config.tenant_header) or header.lower() in _TAKEN_HEADERS:
        raise BadInput(f"tenant_header must name a header that has no other use, such as X-Tenant, not {header!r}")


def _by_tenant(config: Config, option: str) -> dict[str, str]:
    """Return the entries of an option that are written as `name=value`."""
    found = {}
    for entry in getattr(config, option):
        tenant, _, value = (part.strip() for part in entry.partition("="))
        if not (tenant and value):
            raise BadInput(f"{option} must be entries of the form name=value, not {entry!r}")
        found[tenant] = value
    return found


def _settings(config: Config, earlier: Config | None, profile: str, changes: dict[str, Any], tenant: str) -> Settings:
    """Return one tenant's settings, or for the empty name those of all the others."""
    profile = _by_tenant(config, "tenant_profiles").get(tenant, profile)
    if tenant and profile not in PROFILES:
        raise BadInput(f"tenant_profiles must give {tenant} one of {', '.join(PROFILES)}, not {profile!r}")
    folder = _pack_folder(config, tenant)
    if earlier and folder == _pack_folder(earlier, tenant):  # a workspace that has gone must not block other changes
        pack = earlier.of_tenant(tenant).settings[PackOptions].context_pack
    else:
        pack = _pack("tenant_context_packs" if tenant else "context_pack", folder)
    return Settings.of(profile, context_pack=pack, **changes)


def _pack_folder(config: Config, tenant: str) -> str:
    """Return the workspace of a tenant's context pack. Tenants share none, unless it is named for each."""
    if config.has_tenants:
        return _by_tenant(config, "tenant_context_packs").get(tenant, "")
    return config.context_pack


def _own_value(option: Field[Any], value: Any) -> Any:
    if option.type is float:
        if (amount := _setting(option, value)) is None or not amount >= 0:
            raise BadInput(f"{option.name} must be a number of 0 or more, not {value!r}")
        return amount
    if option.type in (int, int | None) and value is not None and value < option.metadata["least"]:
        raise BadInput(f"{option.name} must be a whole number of {option.metadata['least']} or more, not {value}")
    return _names(value) if option.type == TEXTS else value


def _setting(option: Field[Any], value: Any) -> Any:
    """Parse a setting; None means the profile's value."""
    if option.type is bool:
        if value.lower() not in (AUTO, *_SWITCH):
            raise BadInput(f"{option.name} must be one of {', '.join(SWITCH_CHOICES)}, not {value!r}")
        return _SWITCH.get(value.lower())
    if option.type == TEXTS:
        return (tuple(filter(None, value)) if option.name == "pin_patterns" else _names(value)) or None
    if option.type is float:
        try:
            return float(value) if value else None
        except ValueError:
            raise BadInput(f"{option.name} must be a number, not {value!r}") from None
    return value


def _names(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _pack(option: str, folder: str) -> Callable[[], str] | None:
    if not folder:
        return None
    if not (path := Path(folder).expanduser().absolute()).is_dir():
        raise BadInput(f"{option} must be a folder, and {folder!r} is not")
    recent, console = RecentPack(path), Console()

    def pack() -> str:
        try:
            return recent()
        except UnreadableFile as error:
            console.warn_once(f"{error}; new conversations get no context pack")
            return ""

    return pack
