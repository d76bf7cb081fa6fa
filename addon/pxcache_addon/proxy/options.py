"""The `pxcache_*` options: declared to mitmproxy in the few types that it has, and read back as a checked `Config`."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import Field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Optional

from mitmproxy.exceptions import OptionsError
from mitmproxy.optmanager import OptManager

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.proxy.config import OWN_OPTIONS, Config, networks
from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.hosts import HostPattern
from pxcache_core.prompt.bad_input import BadInput
from pxcache_core.steps.context_pack import PackOptions
from pxcache_core.steps.settings import OPTIONS, PROFILES, Settings

PREFIX = "pxcache_"
_AUTO = "auto"
_SWITCH_CHOICES = (_AUTO, "on", "off")
_TEXTS = tuple[str, ...]

_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    int | None: "a whole number",
    Sequence[str]: "a list of names",
}
_SWITCH = {"on": True, "off": False, "true": True, "false": False}
_HEADER_NAME = re.compile(r"[a-z0-9_-]*", re.IGNORECASE)
_TAKEN_HEADERS = ("authorization", "proxy-authorization", "x-api-key", "x-goog-api-key", "api-key", "cookie", "host")
_TENANTS = f"{PREFIX}tenants"
_TENANTS_IS_GONE = (
    f"there is no option {_TENANTS}: each user of proxyauth is a tenant. Remove the option. If it was false, also set "
    "pxcache_relay_hosts=* to let those users reach every host, and pxcache_admins to show someone all their figures"
)


class OptionDeclaration(NamedTuple):
    """The arguments of mitmproxy's `add_option`."""

    name: str
    typespec: Any
    default: Any
    help: str
    choices: Sequence[str] | None = None


def declarations() -> Iterator[OptionDeclaration]:
    """Yield every option: the profile, the proxy's own, and the settings of the steps."""
    summary = f"The set of defaults for rewriting: {', '.join(PROFILES)}."
    yield OptionDeclaration(f"{PREFIX}profile", str, "balanced", summary, tuple(PROFILES))
    for option in OWN_OPTIONS:
        yield OptionDeclaration(PREFIX + option.name, *_type_and_default(option), option.metadata["summary"])
    yield from map(_declare_setting, OPTIONS)


def _type_and_default(option: Field[Any]) -> tuple[Any, Any]:
    """Return one of the proxy's own options in the types that mitmproxy has."""
    if option.type is float:
        return str, f"{option.default:g}"
    if option.type == int | None:
        return Optional[int], option.default  # noqa: UP045
    if option.type == _TEXTS:
        return Sequence[str], []
    return option.type, option.default


def _declare_setting(option: Field[Any]) -> OptionDeclaration:
    """Declare a setting whose default defers to the profile. mitmproxy has no float or optional bool."""
    name = PREFIX + option.name
    summary = option.metadata["summary"]
    if option.type is bool:
        return OptionDeclaration(name, str, _AUTO, summary, _SWITCH_CHOICES)
    if option.type == _TEXTS:
        return OptionDeclaration(name, Sequence[str], [], summary)
    if option.type is int:
        return OptionDeclaration(name, Optional[int], None, summary)  # noqa: UP045
    return OptionDeclaration(name, Optional[str], None, summary)  # noqa: UP045


def adopt_deferred(options: OptManager) -> None:
    """Apply what was set before the options were declared. Raises BadInput."""
    declared = {declaration.name: declaration.typespec for declaration in declarations()}
    ours = {name: options.deferred.pop(name) for name in list(options.deferred) if name.startswith(PREFIX)}
    for name in ours.keys() - declared.keys():
        raise BadInput(no_such_option(name, declared))
    for name, value in ours.items():  # one by one, since mitmproxy's messages may not say which was wrong
        options.deferred[name] = _from_yaml(value, declared[name])
        try:
            options.process_deferred()
        except TypeError:
            raise BadInput(f"{name} must be {_TYPE_NAMES.get(declared[name], 'text')}, not {value!r}") from None
        except OptionsError as error:
            raise BadInput(str(error) if name in str(error) else f"{name}: {error}") from None
        finally:
            options.deferred.pop(name, None)


def no_such_option(name: str, known: Iterable[str]) -> str:
    """Return the message for an unknown name, which says what to set instead."""
    if _TENANTS in (name, PREFIX + name):
        return _TENANTS_IS_GONE
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
    return f"there is no option {name}; the nearest is {nearest}"


def _from_yaml(value: Any, typespec: Any) -> Any:
    """Convert config.yaml's `true`, `3.5` or bare name to the type that mitmproxy demands."""
    if typespec in (str, str | None) and isinstance(value, bool | int | float):
        return str(value).lower()
    if typespec == Sequence[str] and isinstance(value, str):
        return [value]
    return value


def read(options: OptManager, earlier: Config | None = None) -> Config:
    """Return the checked options. Raises BadInput, naming the option and its allowed values."""
    try:
        own = {option.name: _own_value(option, getattr(options, PREFIX + option.name)) for option in OWN_OPTIONS}
        chosen = {option.name: _setting(option, getattr(options, PREFIX + option.name)) for option in OPTIONS}
        changes = {name: value for name, value in chosen.items() if value is not None}
        has_tenants = bool(own["tenant_header"] or getattr(options, "proxyauth", None))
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
    header = config.tenant_header
    if not _HEADER_NAME.fullmatch(header) or header.lower() in _TAKEN_HEADERS:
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
    """Parse and check one of the proxy's own options."""
    if option.type is float:
        amount = _setting(option, value)
        if amount is None or not amount >= 0:
            raise BadInput(f"{option.name} must be a number of 0 or more, not {value!r}")
        return amount
    if option.type in (int, int | None) and value is not None and value < option.metadata["least"]:
        raise BadInput(f"{option.name} must be a whole number of {option.metadata['least']} or more, not {value}")
    if option.type == _TEXTS:
        return _names(value)
    return value


def _setting(option: Field[Any], value: Any) -> Any:
    """Parse a setting; None means the profile's value."""
    if option.type is bool:
        if value.lower() not in (_AUTO, *_SWITCH):
            raise BadInput(f"{option.name} must be one of {', '.join(_SWITCH_CHOICES)}, not {value!r}")
        return _SWITCH.get(value.lower())
    if option.name == "pin_patterns":  # a pattern may hold commas
        return tuple(filter(None, value)) or None
    if option.type == _TEXTS:
        return _names(value) or None
    if option.type is float:
        try:
            return float(value) if value else None
        except ValueError:
            raise BadInput(f"{option.name} must be a number, not {value!r}") from None
    return value


def _names(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _pack(option: str, folder: str) -> Callable[[], str] | None:
    """Return what makes the context pack of a folder, or None if no folder is named."""
    if not folder:
        return None
    path = Path(folder).expanduser().absolute()
    if not path.is_dir():
        raise BadInput(f"{option} must be a folder, and {folder!r} is not")
    from pxcache_addon.files.context_pack import RecentPack  # few users have one, and its libraries take memory

    recent = RecentPack(path)
    console = Console()

    def pack() -> str:
        try:
            return recent()
        except UnreadableFile as error:
            console.warn_once(f"{error}; new conversations get no context pack")
            return ""

    return pack
