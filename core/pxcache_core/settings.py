"""Everything a user can set about rewriting. A profile is only a set of defaults."""

import re
from collections.abc import Callable, Collection
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from enum import StrEnum
from typing import Any, TypeVar

T = TypeVar("T")


class Step(StrEnum):
    """The ways in which a request can be changed, as events name them."""

    REPEATS = "repeats"
    TURN_META = "turn_meta"
    BUDGET = "budget"
    IMAGE = "image"
    RESTORE = "restore"
    MASK = "mask"
    COMPACT_INPUT = "compact_input"
    COLLAPSE = "collapse"
    REPAIR = "repair"
    MOVE_ENVIRONMENT = "move_environment"
    CONTEXT_PACK = "context_pack"
    BREAKPOINTS = "breakpoints"
    CONTEXT_EDITING = "context_editing"


_IMAGED = ("results", "reads", "old_results", "tools", "system", "reminders")
_SWITCHES: dict[Step, tuple[str, ...]] = {step: (step.value,) for step in Step} | {
    Step.IMAGE: (*(f"image_{what}" for what in _IMAGED), "collapse"),
    Step.COMPACT_INPUT: ("compact_inputs",),
}


def described(default: T, summary: str, least: int = 0) -> T:
    """A dataclass field that users can set as an option."""
    return field(default=default, metadata={"summary": summary, "least": least})


def _misfit(option: Field[Any], value: Any) -> str:
    """What the option takes, if `value` is not that."""
    least = option.metadata["least"]
    if option.type is bool:
        return "" if type(value) is bool else "true or false"
    if option.type is int:
        return "" if type(value) is int and value >= least else f"a whole number of {least} or more"
    if option.type is float:
        return "" if type(value) in (int, float) and least <= value < float("inf") else f"a number of {least} or more"
    return "" if isinstance(value, list | tuple) and all(isinstance(one, str) for one in value) else "a list of strings"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Build one with `Settings.of(profile, ...)`. The defaults here are those of `lossless`."""

    profile: str = "lossless"

    repeats: bool = described(True, "Send a repeated result, or run of lines, as a pointer to the earlier copy.")
    repeats_min_chars: int = described(1024, "Results shorter than this never get pointers.")
    turn_meta: bool = described(True, "Send an unchanged turn-metadata block as a reference.")
    turn_meta_tags: tuple[str, ...] = described(("turn_meta",), "The tags of turn-metadata blocks.")

    budget: bool = described(False, "Cut the middle out of long results.")
    budget_chars: int = described(12_000, "Results longer than this are cut.", 1)
    budget_head_chars: int = described(4000, "How much of a cut result's start is kept.")
    budget_tail_chars: int = described(4000, "How much of a cut result's end is kept.")
    budget_file_reads: bool = described(False, "Cut file reads too, where they cannot be imaged.")
    budget_exclude: tuple[str, ...] = described((), "Tools whose results are never cut.")

    image_all_models: bool = described(
        False, "Image for every vision model, not only those whose reading is published."
    )
    image_results: bool = described(False, "Image long results other than file reads.")
    image_reads: bool = described(False, "Image long file reads.")
    image_results_min_chars: int = described(6000, "Results shorter than this are not imaged when first sent.")
    image_old_results: bool = described(False, "At an epoch, image old results that are not masked.")
    image_old_results_min_chars: int = described(2000, "Old results shorter than this are not imaged.")
    image_tools: bool = described(False, "Image tool descriptions as one reference sheet.")
    image_tools_min_chars: int = described(2000, "Tool descriptions that total less than this stay text.")
    image_system: bool = described(False, "Image the static part of the system prompt.")
    image_system_min_chars: int = described(2000, "System blocks shorter than this stay text.")
    image_reminders: bool = described(False, "Image long system-reminder blocks.")
    image_reminders_min_chars: int = described(6000, "Reminders shorter than this stay text.")
    max_pages: int = described(10, "The most pages for one result; a longer one is cut to fit.", 1)
    page_columns: int = described(1, "Columns side by side on a page.", 1)
    page_reflow: bool = described(True, "Fill rows, with a visible sign for each line break.")
    page_wrap: int = described(0, "Wrap rows at this many characters; 0 is as wide as fits.")
    fact_sheet_chars: int = described(2500, "The most characters in the fact sheet beside a set of pages.")
    terse: bool = described(False, "Drop articles, fillers and politeness from prose that is about to be imaged.")
    pin_tools: tuple[str, ...] = described((), "Tools whose results are never imaged.")
    pin_patterns: tuple[str, ...] = described((), "Text that matches one of these regular expressions is never imaged.")
    keep_originals: bool = described(False, "Store the text of imaged and cut blocks for `pxcache recover`.")
    chars_per_token: float = described(0.0, "Characters in a token for the imaging gate; 0 counts and calibrates.")
    expected_turns: int = described(0, "Further turns to plan for; 0 judges from the conversation so far.")

    breakpoints: bool = described(True, "Add cache breakpoints where they pay.")
    repair: bool = described(True, "Keep the first-seen tool order and system prompt, and tell the model what changed.")
    move_environment: bool = described(False, "Move the system prompt's environment block into the conversation.")

    mask: bool = described(False, "At an epoch, replace old results with stubs.")
    mask_window: int = described(6, "Results of this many recent turns are not masked or collapsed.", 1)
    mask_min_chars: int = described(400, "Results shorter than this are not masked.")
    mask_never: tuple[str, ...] = described((), "Tools whose results are never masked.")
    mask_early: tuple[str, ...] = described((), "Tools whose results may be masked after one turn.")
    shorten_errors: bool = described(False, "Cut and mask errors like other results.")
    restore: bool = described(
        True, "Give the file in place of a client's `unchanged` note whose copy is no longer text."
    )
    compact_inputs: bool = described(False, "At an epoch, cut old write and edit calls down to a few fields.")
    compact_keep_fields: tuple[str, ...] = described(("file_path", "filePath", "path"), "The fields that they keep.")
    collapse: bool = described(False, "At an epoch, replace old closed rounds with pages.")
    context_editing: bool = described(False, "On models that bind thinking, have the provider clear old results.")

    # Given a tool's name (empty for other text) and the text; true keeps it from being imaged.
    pin: Callable[[str, str], bool] | None = None
    # Gives the text to add to the system prompt of a new conversation.
    context_pack: Callable[[], str] | None = None

    @classmethod
    def of(cls, profile: str = "balanced", **changes: Any) -> "Settings":
        if profile not in PROFILES:
            raise ValueError(f"profile must be one of {', '.join(PROFILES)}, not {profile!r}")
        known = [option.name for option in fields(cls)]
        for name in changes.keys() - known:
            likely = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, 1))
            raise ValueError(f"there is no option {name}{likely}")
        return cls(profile=profile, **PROFILES[profile] | changes)

    def __post_init__(self) -> None:
        for option in OPTIONS:
            if wanted := _misfit(option, value := getattr(self, option.name)):
                raise ValueError(f"{option.name} must be {wanted}, not {value!r}")
        for name in ("pin", "context_pack"):
            if not ((value := getattr(self, name)) is None or callable(value)):
                raise ValueError(f"{name} must be a function, not {value!r}")
        if self.budget_head_chars + self.budget_tail_chars > self.budget_chars:
            raise ValueError("budget_head_chars and budget_tail_chars must add up to at most budget_chars")
        for tag in self.turn_meta_tags:
            if not re.fullmatch(r"[A-Za-z][\w-]*", tag):
                raise ValueError(f"turn_meta_tags must be bare tag names such as turn_meta, not {tag!r}")
        for pattern in self.pin_patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"pin_patterns must be regular expressions; {pattern!r} is not: {error}") from None

    @property
    def is_passive(self) -> bool:
        return not any(getattr(self, name) for names in _SWITCHES.values() for name in names)

    def without(self, steps: Collection[Step]) -> "Settings":
        off: dict[str, Any] = {
            name: None if name == "context_pack" else False for step in steps for name in _SWITCHES[step]
        }
        return replace(self, **off) if off else self


OPTIONS = tuple(option for option in fields(Settings) if option.metadata)

_BALANCED: dict[str, Any] = dict.fromkeys(("budget", "mask", "image_results", "image_old_results"), True)
_MAX: dict[str, Any] = dict.fromkeys(
    (
        "image_all_models",
        "image_reads",
        "image_tools",
        "image_system",
        "collapse",
        "budget_file_reads",
        "shorten_errors",
    ),
    True,
)
PROFILES: dict[str, dict[str, Any]] = {
    "observe": dict.fromkeys(("repeats", "turn_meta", "breakpoints", "repair", "restore"), False),
    "lossless": {},
    "balanced": _BALANCED,
    "max": _BALANCED | _MAX | {"budget_chars": 10_000, "image_results_min_chars": 1200},
}
