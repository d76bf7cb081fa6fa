"""How a step declares its options, and how it reads their values."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Annotated, Any, ClassVar, TypeVar, cast

import msgspec

T = TypeVar("T")
Group = TypeVar("Group", bound="Options")

_ALLOWED: dict[Any, str] = {int: "a whole number of {} or more", float: "a number of {} or more", bool: "true or false"}


def described(default: T, summary: str, least: int = 0, **profiles: T) -> T:
    """Return a dataclass field that users can set as an option.

    `default` holds for `lossless`. `profiles` gives the value for others; `max` follows `balanced` unless it is named.
    """
    if "balanced" in profiles:
        profiles.setdefault("max", profiles["balanced"])
    return field(default=default, metadata={"summary": summary, "least": least, "profiles": profiles})


@dataclass(frozen=True)
class Options:
    """A group of options. Building one raises ValueError for a wrong value, and says what is allowed."""

    heading: ClassVar[str] = ""  # in the manual

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if option.metadata:
                _check(option, value)
            elif value is not None and not callable(value):  # a function, which only the library can pass
                raise ValueError(f"{option.name} must be a function, not {value!r}")


def _check(option: Field[Any], value: object) -> None:
    least = option.metadata["least"]
    wanted: Any = option.type
    if wanted in (int, float):
        wanted = Annotated[wanted, msgspec.Meta(ge=least, lt=2**62)]
    try:
        msgspec.convert(value, wanted)
    except msgspec.ValidationError:
        allowed = _ALLOWED.get(option.type, "a list of strings").format(least)
        raise ValueError(f"{option.name} must be {allowed}, not {value!r}") from None


@dataclass(frozen=True)
class OptionValues:
    """The value of every option, by group: `values[BudgetOptions].budget_chars`."""

    groups: Mapping[type[Options], Options]

    def __getitem__(self, group: type[Group]) -> Group:
        return cast(Group, self.groups[group])
