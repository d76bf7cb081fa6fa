"""Which old content an epoch may take out of view, and the stubs that it leaves."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby

from pxcache_core.assemble import View
from pxcache_core.content import REMINDER, unwrap
from pxcache_core.jsonio import as_text, try_parse
from pxcache_core.ledger.chain import Chain
from pxcache_core.ledger.records import Form, Pointer
from pxcache_core.prompt import SIGNATURE, Block, Image, Kind
from pxcache_core.settings import Settings, Step
from pxcache_core.steps.past import is_unchanged_note
from pxcache_core.tools import Action, Use, shorten
from pxcache_core.wire.base import dig

_SHORTEST_WINDOW = 6  # for results that a later read or write has superseded
_IMAGED_WINDOWS = 1.5  # an old file read younger than this many windows becomes pages, not a stub
_RELAYS_USER = re.compile(r"\buser\b.{0,40}\b(?:sent|said|wrote|message)")
# How agents open the result of a call that the user turned down or commented on.
_USERS_ANSWER = re.compile(r"\W{0,9}(?:[Ee]rror\W{1,9})?The user .{0,400}?\b(?:said|feedback)\b", re.DOTALL)


class Fate(Enum):
    STAYS = auto()
    MASKED = auto()
    IMAGED = auto()


@dataclass
class Round:
    """One assistant turn and what answered it, with what may become of them."""

    blocks: list[Block]
    fates: dict[int, tuple[Fate, int]] = field(default_factory=dict)  # by index, with the turns since it was due
    compactable: list[Block] = field(default_factory=list)  # results whose calls may be compacted
    collapsible: bool = False


@dataclass
class Review:
    """Goes through a conversation from its end, since only later turns show what is still needed."""

    chain: Chain
    seen: View
    uses: Mapping[int, Use]
    settings: Settings
    can_image: bool
    _needed: set[Pointer] = field(default_factory=set)
    _relied_on: set[str] = field(default_factory=set)  # paths for which the client said "unchanged"
    _replaced: set[str | int] = field(default_factory=set)  # whole files, and calls, that come again later
    _in_use: set[str] = field(default_factory=set)  # file names
    _user_spoke: bool = False  # in a later round

    def rounds(self, blocks: Sequence[Block]) -> Iterator[Round]:
        """Newest first."""
        newest = blocks[-1].turn
        live = (block for block in reversed(blocks) if not block.static and block.index not in self.seen.collapsed)
        for turn, run in groupby(live, key=lambda block: block.turn):
            yield self._review(Round(list(run)[::-1]), newest - turn)

    def _review(self, round_: Round, age: int) -> Round:
        settings = self.settings
        old = age >= settings.mask_window
        round_.collapsible = old and settings.collapse and self.can_image
        for block in reversed(round_.blocks):
            if block.kind is Kind.IMAGE and block.index in self.chain.keys:
                # No call can fetch an attachment again, so those of the request that is being worked on stay.
                if settings.mask and old and self._user_spoke and not block.fixed and not self._form(block).steps:
                    round_.fates[block.index] = (Fate.MASKED, age - settings.mask_window)
            elif use := self.uses.get(block.index):
                self._review_result(round_, block, use, age)
        self._user_spoke = self._user_spoke or any(map(_is_from_user, round_.blocks))
        return round_

    def _review_result(self, round_: Round, block: Block, use: Use, age: int) -> None:
        settings, key, form = self.settings, self.chain.keys[block.index], self._form(block)
        superseded = use.identity in self._replaced or (use.action is Action.READ and use.target in self._replaced)
        in_use = use.prints_files and not superseded and any(_file_name(path) in self._in_use for path in use.paths)
        relied_on = use.action is Action.READ and use.target in self._relied_on
        is_words = use.action is Action.WORDS or bool(_USERS_ANSWER.match(block.text))
        held = in_use or relied_on or is_words or block.fixed or Pointer(key) in self._needed
        fate, due = (Fate.STAYS, 0) if held else self._fate(block, use, form, age, superseded)
        if fate is not Fate.STAYS:
            round_.fates[block.index] = (fate, age - due)
        if fate is not Fate.MASKED:
            self._needed.update(form.pointers)
        call_is_free = (
            Pointer(key, in_call=True) not in self._needed and Pointer(key, in_call=True) not in self.seen.lost
        )
        if (
            settings.compact_inputs
            and use.changes_files
            and block.is_tool_part
            and call_is_free
            and age >= settings.mask_window
        ):
            round_.compactable.append(block)
        if round_.collapsible:
            pictured = fate is not Fate.MASKED and Step.MASK not in form.steps and bool(form.drawing or block.images)
            typed = _RELAYS_USER.search(unwrap(block.text)[1].after)
            held |= use.name in settings.pin_tools and fate is not Fate.MASKED and Step.MASK not in form.steps
            round_.collapsible = not (held or pictured or typed or Pointer(key, in_call=True) in self._needed)
        self._note(block, use, form, age)

    def _fate(self, block: Block, use: Use, form: Form, age: int, superseded: bool) -> tuple[Fate, int]:
        """What may become of a result that nothing holds, and at which age that fell due."""
        settings = self.settings
        if (block.error and not settings.shorten_errors) or Step.MASK in form.steps:
            return Fate.STAYS, 0
        size = len(form.text or block.text)
        window = min(settings.mask_window, _SHORTEST_WINDOW) if superseded else settings.mask_window
        window = 1 if use.name in settings.mask_early else window
        maskable = settings.mask and use.name not in settings.mask_never
        # A pointer is short, but would hold its target in view for ever.
        maskable &= size >= settings.mask_min_chars or bool(block.images or form.pointers)
        worth_pages = self.can_image and settings.image_old_results and size >= settings.image_old_results_min_chars
        worth_pages &= not block.error
        # Agents come back to files, and hardly ever to the output of an old command.
        may_return = use.prints_files and not superseded and age < _IMAGED_WINDOWS * window
        spent = not may_return or window < settings.mask_window or settings.collapse
        if age >= window and maskable and (spent or block.images or not worth_pages):
            return Fate.MASKED, window
        if age >= settings.mask_window and worth_pages and not form.drawing:
            return Fate.IMAGED, settings.mask_window
        return Fate.STAYS, 0

    def _note(self, block: Block, use: Use, form: Form, age: int) -> None:
        """What this result means for those before it."""
        if age < self.settings.mask_window:
            self._in_use.update(map(_file_name, use.paths))
        if is_unchanged_note(block, use) and not form.steps:
            self._relied_on.add(use.target)
        elif not block.error:
            self._relied_on.discard(use.target)
            self._replaced.add(use.identity)
            if use.whole_file and Step.BUDGET not in form.steps:
                self._replaced.add(use.target)

    def _form(self, block: Block) -> Form:
        return self.seen.forms.get(block.index) or Form()


def _is_from_user(block: Block) -> bool:
    return block.kind is Kind.IMAGE or (block.kind is Kind.TEXT and not block.text.lstrip().startswith(REMINDER))


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def masked(block: Block, use: Use | None) -> Form:
    images = "".join(f", {_describe(image)}" for image in block.images)
    if use is None:
        stub = f"{SIGNATURE}: old attachment left out: turn {block.turn}{images}. Ask for it again if you need it.]"
        return Form((Step.MASK,), text=stub)
    advice = "Repeat the call to see it" if use.harmless else "Do not rerun it; check the current state"
    size = f", {len(block.text):,} characters" if block.text else ""
    stub = f"{SIGNATURE}: old result left out: {use.label}, turn {block.turn}{size}{images}. {advice}.]"
    envelope = unwrap(block.text)[1]
    return Form(
        (Step.MASK,), text=envelope.wrap(stub) if envelope.before or _RELAYS_USER.search(envelope.after) else stub
    )


def _describe(image: Image) -> str:
    """An image that is given by reference has a name and no known size. One that is inline has no name of its own."""
    if name := _reference(image):
        return f"the image {shorten(name)}"
    size = image.measure()
    return f"a {size[0]}x{size[1]} {image.media_type}" if size else "an image"


def _reference(image: Image) -> str:
    """Its address or file id."""
    if "/" in image.media_type:  # only inline data has one
        return ""
    source = try_parse(image.data) or image.data
    name = dig(source, "url") or dig(source, "file_id") or source
    return name.partition("?")[0] if isinstance(name, str) else ""


def compacted(result: Block, keep: Sequence[str]) -> str | None:
    """The arguments of the call that `result` answers, with the long values of all other fields left out."""
    if result.call is None or not result.call.source.startswith("{"):
        return None
    arguments = result.call.arguments
    notes = {name: f"{SIGNATURE}: {len(as_text(value)):,} characters left out]" for name, value in arguments.items()}
    long = {
        name: note for name, note in notes.items() if name not in keep and len(as_text(arguments[name])) > 2 * len(note)
    }
    return as_text(arguments | long) if long else None
