"""The `pxcache_*` options: declared to mitmproxy, and read back as one checked value."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Optional

from mitmproxy.exceptions import OptionsError
from mitmproxy.optmanager import OptManager

from pxcache_addon.context_pack import RecentPack
from pxcache_addon.files import UnreadableFile
from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.hosts import HostPattern
from pxcache_core.settings import OPTIONS, PROFILES, Settings, described

PREFIX = "pxcache_"

_AUTO = "auto"
_SWITCH = {"on": True, "off": False, "true": True, "false": False}
_SWITCH_CHOICES = (_AUTO, "on", "off")
_TEXTS = tuple[str, ...]
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    int | None: "a whole number",
    Sequence[str]: "a list of names",
}


@dataclass(frozen=True)
class Config:
    """What the proxy itself can be told, and the settings for rewriting."""

    dir: str = described("", "The folder for the ledger and the event log; by default, the user's state folder.")
    hosts: tuple[str, ...] = described((), "More LLM hosts, each as `name` or `name:port`; `*` matches anything.")
    allow_remote: bool = described(False, "Serve clients on other machines too.")
    websocket: bool = described(True, "Let clients use WebSocket; if false, they are made to fall back to HTTP.")
    probe: bool = described(False, "Ask the provider to count the client's request, in place of an estimate.")
    keep_alive: int = described(0, "The most times that an idle conversation's cache is renewed; 0 never renews.")
    context_pack: str = described("", "A workspace whose summary is added to the system prompt of new conversations.")
    ledger_days: int = described(30, "Forget conversations unused for this many days.", 1)
    ledger_mb: int = described(2048, "Forget the longest unused conversations once the ledger is larger than this.", 1)

    settings: Settings = field(default_factory=lambda: Settings.of("observe"))

    @cached_property
    def host_patterns(self) -> list[HostPattern]:
        return [HostPattern.parse(host) for host in self.hosts]


OWN_OPTIONS = tuple(option for option in fields(Config) if option.metadata)


class Declaration(NamedTuple):
    """The arguments of mitmproxy's `add_option`."""

    name: str
    typespec: Any
    default: Any
    help: str
    choices: Sequence[str] | None = None


def declarations() -> Iterator[Declaration]:
    summary = f"The set of defaults for rewriting: {', '.join(PROFILES)}."
    yield Declaration(f"{PREFIX}profile", str, "balanced", summary, tuple(PROFILES))
    for option in OWN_OPTIONS:
        typespec, default = (Sequence[str], []) if option.type == _TEXTS else (option.type, option.default)
        yield Declaration(PREFIX + option.name, typespec, default, option.metadata["summary"])
    yield from map(_declare_setting, OPTIONS)


def _declare_setting(option: Field[Any]) -> Declaration:
    """Every setting has a value that leaves it to the profile. mitmproxy has no float, and no optional bool."""
    name, summary = PREFIX + option.name, option.metadata["summary"]
    if option.type is bool:
        return Declaration(name, str, _AUTO, summary, _SWITCH_CHOICES)
    if option.type == _TEXTS:
        return Declaration(name, Sequence[str], [], summary)
    return Declaration(name, Optional[int] if option.type is int else Optional[str], None, summary)  # noqa: UP045


def adopt_deferred(options: OptManager) -> None:
    """Apply what was set before the options were declared. Raises ValueError."""
    declared = {declaration.name: declaration.typespec for declaration in declarations()}
    ours = {name: options.deferred.pop(name) for name in list(options.deferred) if name.startswith(PREFIX)}
    for name in ours.keys() - declared.keys():
        nearest = difflib.get_close_matches(name, declared, n=1, cutoff=0)[0]
        raise ValueError(f"there is no option {name}; the nearest is {nearest}")
    for name, value in ours.items():  # one by one, since mitmproxy's messages may not say which was wrong
        options.deferred[name] = _from_yaml(value, declared[name])
        try:
            options.process_deferred()
        except TypeError:
            raise ValueError(f"{name} must be {_TYPE_NAMES.get(declared[name], 'text')}, not {value!r}") from None
        except OptionsError as error:
            raise ValueError(str(error) if name in str(error) else f"{name}: {error}") from None
        finally:
            options.deferred.pop(name, None)


def _from_yaml(value: Any, typespec: Any) -> Any:
    """In config.yaml people write `true`, `3.5` or one bare name, which mitmproxy would refuse for its type."""
    if typespec in (str, str | None) and isinstance(value, bool | int | float):
        return str(value).lower()
    return [value] if typespec == Sequence[str] and isinstance(value, str) else value


def read(options: OptManager, earlier: Config | None = None) -> Config:
    """Raises ValueError, with the option and the values that it allows."""
    try:
        own = {option.name: _own_value(option, getattr(options, PREFIX + option.name)) for option in OWN_OPTIONS}
        chosen = {option.name: _setting(option, getattr(options, PREFIX + option.name)) for option in OPTIONS}
        changes = {name: value for name, value in chosen.items() if value is not None}
        pack = _pack(own["context_pack"], earlier)
        settings = Settings.of(options.pxcache_profile, context_pack=pack, **changes)
        for host in own["hosts"]:
            HostPattern.parse(host)
    except ValueError as error:
        raise ValueError(f"{PREFIX}{error}") from None
    return Config(**own, settings=settings)


def _own_value(option: Field[Any], value: Any) -> Any:
    if option.type is int and value < option.metadata["least"]:
        raise ValueError(f"{option.name} must be a whole number of {option.metadata['least']} or more, not {value}")
    return _names(value) if option.type == _TEXTS else value


def _setting(option: Field[Any], value: Any) -> Any:
    """None leaves it to the profile."""
    if option.type is bool:
        if value.lower() not in (_AUTO, *_SWITCH):
            raise ValueError(f"{option.name} must be one of {', '.join(_SWITCH_CHOICES)}, not {value!r}")
        return _SWITCH.get(value.lower())
    if option.type == _TEXTS:
        return (tuple(filter(None, value)) if option.name == "pin_patterns" else _names(value)) or None
    if option.type is float:
        try:
            return float(value) if value else None
        except ValueError:
            raise ValueError(f"{option.name} must be a number, not {value!r}") from None
    return value


def _names(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _pack(folder: str, earlier: Config | None) -> Callable[[], str] | None:
    if earlier and folder == earlier.context_pack:  # a workspace that has gone must not block other changes
        return earlier.settings.context_pack
    if not folder:
        return None
    if not (path := Path(folder).expanduser().absolute()).is_dir():
        raise ValueError(f"context_pack must be a folder, and {folder!r} is not")
    recent, console = RecentPack(path), Console()

    def pack() -> str:
        try:
            return recent()
        except UnreadableFile as error:
            console.warn_once(f"{error}; new conversations get no context pack")
            return ""

    return pack
