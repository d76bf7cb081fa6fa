"""How a step declares its options, and how it reads their values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, TypeVar, cast

import msgspec

T = TypeVar("T")
Group = TypeVar("Group", bound="Options")

_NUMBERS: dict[Any, str] = {int: "a whole number of {} or more", float: "a number of {} or more"}


def described(default: T, summary: str, least: int = 0, **profiles: T) -> T:
    """Return a dataclass field that users can set as an option.

    `default` holds for `lossless`. `profiles` gives the value for others; `max` follows `balanced` unless it is named.
    """
    inherited = {"max": profiles["balanced"]} if "balanced" in profiles else {}
    return field(default=default, metadata={"summary": summary, "least": least, "profiles": inherited | profiles})


@dataclass(frozen=True)
class Options:
    """A group of options. Building one raises ValueError for a wrong value, and says what is allowed."""

    heading: ClassVar[str] = ""  # in the manual

    def __post_init__(self) -> None:
        for option in fields(self):
            value, least = getattr(self, option.name), option.metadata.get("least")
            if least is None:  # a function, which only the library can pass
                if not (value is None or callable(value)):
                    raise ValueError(f"{option.name} must be a function, not {value!r}")
                continue
            try:
                bounds = msgspec.Meta(ge=least, lt=2**62)
                msgspec.convert(value, Annotated[option.type, bounds] if option.type in _NUMBERS else option.type)
            except msgspec.ValidationError:
                wanted = _NUMBERS.get(option.type, "true or false" if option.type is bool else "a list of strings")
                raise ValueError(f"{option.name} must be {wanted.format(least)}, not {value!r}") from None


@dataclass(frozen=True)
class OptionValues:
    """The value of every option, by group: `values[BudgetOptions].budget_chars`."""

    groups: Mapping[type[Options], Options]

    def __getitem__(self, group: type[Group]) -> Group:
        return cast(Group, self.groups[group])
