"""Declares the options to mitmproxy, in the few types that it has."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import Field
from typing import Any, NamedTuple, Optional

from mitmproxy.exceptions import OptionsError
from mitmproxy.optmanager import OptManager

from pxcache_addon.proxy.options.config import OWN_OPTIONS
from pxcache_core.pipeline.settings import OPTIONS, PROFILES
from pxcache_core.prompt.bad_input import BadInput

PREFIX = "pxcache_"
AUTO = "auto"
SWITCH_CHOICES = (AUTO, "on", "off")
TEXTS = tuple[str, ...]

_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    int | None: "a whole number",
    Sequence[str]: "a list of names",
}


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
        yield Declaration(PREFIX + option.name, *_type_and_default(option), option.metadata["summary"])
    yield from map(_declare_setting, OPTIONS)


def _type_and_default(option: Field[Any]) -> tuple[Any, Any]:
    """Return one of the proxy's own options in the types that mitmproxy has."""
    if option.type is float:
        return str, f"{option.default:g}"
    if option.type == int | None:
        return Optional[int], option.default  # noqa: UP045
    return (Sequence[str], []) if option.type == TEXTS else (option.type, option.default)


def _declare_setting(option: Field[Any]) -> Declaration:
    """Declare a setting whose default defers to the profile. mitmproxy has no float or optional bool."""
    name, summary = PREFIX + option.name, option.metadata["summary"]
    if option.type is bool:
        return Declaration(name, str, AUTO, summary, SWITCH_CHOICES)
    if option.type == TEXTS:
        return Declaration(name, Sequence[str], [], summary)
    return Declaration(name, Optional[int] if option.type is int else Optional[str], None, summary)  # noqa: UP045


def adopt_deferred(options: OptManager) -> None:
    """Apply what was set before the options were declared. Raises BadInput."""
    declared = {declaration.name: declaration.typespec for declaration in declarations()}
    ours = {name: options.deferred.pop(name) for name in list(options.deferred) if name.startswith(PREFIX)}
    for name in ours.keys() - declared.keys():
        nearest = difflib.get_close_matches(name, declared, n=1, cutoff=0)[0]
        raise BadInput(f"there is no option {name}; the nearest is {nearest}")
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


def _from_yaml(value: Any, typespec: Any) -> Any:
    """Convert config.yaml's `true`, `3.5` or bare name to the type that mitmproxy demands."""
    if typespec in (str, str | None) and isinstance(value, bool | int | float):
        return str(value).lower()
    return [value] if typespec == Sequence[str] and isinstance(value, str) else value
