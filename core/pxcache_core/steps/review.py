"""Which old content an epoch may take out of view. The epoch steps propose their edits from this."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pxcache_core.agents.content import REMINDER, unwrap
from pxcache_core.agents.tools import Action, Use
from pxcache_core.costs.planner import Saving
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.steps.history import is_unchanged_note
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.protect import ProtectOptions
from pxcache_core.steps.renderer import ImageOptions
from pxcache_core.steps.step import Context
from pxcache_core.steps.words import FILE_NAME, Words
from pxcache_core.store.assemble import AppliedForms
from pxcache_core.store.records import MASK, Chunk, Form, Head, Pointer, pointers_to

_SHORTEST_WINDOW = 6  # for results that a later read or write has superseded
# Agents come back to files, and hardly ever to the output of an old command. A file read stays for this many
# windows, and for as long as one of their turns names the file.
_FILE_WINDOWS = 2
_STUB_TOKENS = 75
_CAPTION_TOKENS = 80
_FACT_CHARS_PER_TOKEN = 3
# How agents open the result of a call that the user turned down or commented on.
_USERS_ANSWER = re.compile(r"\W{0,9}(?:[Ee]rror\W{1,9})?The user .{0,400}?\b(?:said|feedback)\b", re.DOTALL)


@dataclass(frozen=True)
class EpochOptions(Options):
    heading = "Old turns"

    epoch_min_tokens: int = described(
        50_000,
        "No epoch begins in a shorter request, or in a warm one under twice that, unless it is nearly full.",
        max=0,
    )
    mask: bool = described(False, "At an epoch, replace old results with stubs.", balanced=True)
    mask_window: int = described(6, "Results of this many recent turns are not masked or collapsed.", 1)
    mask_min_chars: int = described(400, "Results shorter than this are not masked.")
    mask_facts_percent: int = described(10, "A stub keeps exact strings of its result, in this share of its size.")
    mask_never: tuple[str, ...] = described((), "Tools whose results are never masked.")
    mask_early: tuple[str, ...] = described((), "Tools whose results may be masked after one turn.")
    compact_inputs: bool = described(False, "At an epoch, cut old write and edit calls down to a few fields.")
    compact_keep_fields: tuple[str, ...] = described(("file_path", "filePath", "path"), "The fields that they keep.")
    collapse: bool = described(False, "At an epoch, replace old closed rounds with pages.", max=True)


class EpochAction(Enum):
    MASK = auto()
    IMAGE = auto()


class Due(NamedTuple):
    """A block that may be masked or drawn, for how many turns it could have been, and about the tokens left of it."""

    block: Block
    action: EpochAction
    waited: int
    tokens: int


@dataclass
class Round:
    """One assistant turn and what answered it, with what may become of them."""

    blocks: list[Block]
    due: dict[int, Due] = field(default_factory=dict)  # by block index
    compactable: list[Block] = field(default_factory=list)  # results whose calls may be compacted
    collapsible: bool = False


@dataclass(frozen=True)
class EpochCandidates:
    """What an epoch step works on: a request as it would go without a new epoch, and its old rounds."""

    applied: AppliedForms
    head: Head | None
    sizes: dict[int, int]  # tokens as sent, by the index of the client's block
    rounds: list[Round]  # oldest first

    def due(self, action: EpochAction, first: int) -> list[Block]:
        """Return the blocks from index `first` on that are due for `action`."""
        return [d.block for r in self.rounds for at, d in r.due.items() if d.action is action and at >= first]

    def savings(self, action: EpochAction) -> list[Saving]:
        due = ((at, d) for round_ in self.rounds for at, d in round_.due.items() if d.action is action)
        return [Saving(at, self.sizes[at] - d.tokens, d.waited) for at, d in due]


@dataclass
class Overlay:
    """An epoch while the steps build it. All is by block index, and no block before `first` may change."""

    first: int
    head: Head | None = None
    forms: dict[int, Form] = field(default_factory=dict)
    inputs: dict[int, str] = field(default_factory=dict)  # by the index of the call's result
    chunks: dict[range, Chunk] = field(default_factory=dict)
    spans: list[list[Block]] = field(default_factory=list)  # that may collapse
    thinking: int = 0  # how many thinking blocks it drops
    steps: set[str] = field(default_factory=set)

    def words_that_stay(self, old: EpochCandidates, context: Context) -> Words:
        """Return the strings that stay as text, which a fact sheet need not repeat."""
        leaving = old.applied.collapsed | {at for round_ in old.rounds for at in round_.due if at >= self.first}
        leaving |= {block.index for span in self.spans for block in span}
        leaving |= {block.index for block in context.prompt.blocks if block.for_program}
        staying = (
            (b, old.applied.forms.get(b.index) or Form()) for b in context.prompt.blocks if b.index not in leaving
        )
        return Words(form.drawing.caption if form.drawing else form.text or block.text for block, form in staying)


class Proposal(NamedTuple):
    """An epoch step's answer: rough savings for the planner, and how to make the edits if it begins an epoch."""

    savings: list[Saving]
    build: Callable[[Overlay], None]
    latest: float = math.inf  # the index of a block that every epoch must change
    least_tokens: int = 0  # in a shorter request, no epoch may rewrite that block while it is warm


class Review:
    """Goes through a conversation from its end, since only later turns show what is still needed."""

    def __init__(self, applied: AppliedForms, context: Context) -> None:
        self._applied, self._context = applied, context
        self._options, self._imaging = context.settings[EpochOptions], context.settings[ImageOptions]
        self._needed: set[Pointer] = set()
        self._relied_on: set[str] = set()  # paths for which the client said "unchanged"
        self._replaced: set[str | int] = set()  # whole files, and calls, that come again later
        self._named: set[str] = set()  # the file names in what the model and the user wrote lately
        self._user_spoke = False  # in a later round

    def rounds(self) -> Iterator[Round]:
        """Yield the rounds that are still text, newest first."""
        blocks = self._context.prompt.blocks
        live = (block for block in reversed(blocks) if not block.static and block.index not in self._applied.collapsed)
        for turn, run in groupby(live, key=lambda block: block.turn):
            yield self._review(Round(list(run)[::-1]), blocks[-1].turn - turn)

    def _review(self, round_: Round, age: int) -> Round:
        options, context = self._options, self._context
        old = age >= options.mask_window
        round_.collapsible = old and options.collapse and context.renderer is not None
        if age < (1 if options.collapse else _FILE_WINDOWS) * options.mask_window:
            written = (block.text for block in round_.blocks if block.kind in (Kind.CALL, Kind.REPLY, Kind.TEXT))
            self._named.update(*map(_file_names, written))
        for block in reversed(round_.blocks):
            if block.kind is Kind.IMAGE:
                # No call can fetch an attachment again, so those of the request that is being worked on stay.
                is_free = old and self._user_spoke and not block.fixed and not self._form(block).steps
                if options.mask and is_free and self._can_get_back(block, None):
                    round_.due[block.index] = Due(block, EpochAction.MASK, age - options.mask_window, _STUB_TOKENS)
            elif block.kind is Kind.RESULT and (use := context.use(block)):
                self._review_result(round_, block, use, age)
        self._user_spoke = self._user_spoke or any(map(_is_from_user, round_.blocks))
        return round_

    def _review_result(self, round_: Round, block: Block, use: Use, age: int) -> None:
        options, key, form = self._options, self._context.chain.keys[block.index], self._form(block)
        superseded = use.identity in self._replaced or (use.action is Action.READ and use.target in self._replaced)
        in_use = use.prints_files and not superseded and any(map(self._is_in_use, use.paths))
        relied_on = use.action is Action.READ and use.target in self._relied_on
        is_words = use.action is Action.WORDS or bool(_USERS_ANSWER.match(block.text))
        held = in_use or relied_on or is_words or block.fixed or not self._needed.isdisjoint(pointers_to(key))
        held |= bool(form.reread)
        if due := None if held else self._due(block, use, form, age, superseded):
            round_.due[block.index] = due
        goes = due is not None and due.action is EpochAction.MASK
        if not goes:
            self._needed.update(form.pointers)
        call = Pointer(key, in_call=True)
        if options.compact_inputs and use.changes_files and block.is_tool_part and age >= options.mask_window:
            round_.compactable += [] if call in self._needed or call in self._applied.lost else [block]
        if round_.collapsible:
            stays_in_view = not goes and MASK not in form.steps
            held |= stays_in_view and bool(form.drawing or block.images or use.name in self._imaging.pin_tools)
            round_.collapsible = not (held or unwrap(block.text)[1].instructions or call in self._needed)
        self._note(block, use, form)

    def _is_in_use(self, path: str) -> bool:
        """Return whether a recent turn names the file, in a call or in words."""
        words = _file_names(path.replace("\\", "/").rpartition("/")[2])
        return bool(words) and words <= self._named

    def _due(self, block: Block, use: Use, form: Form, age: int, superseded: bool) -> Due | None:
        """Return what may become of a result that nothing relies on."""
        options, imaging, renderer = self._options, self._imaging, self._context.renderer
        if MASK in form.steps or (block.error and not self._context.settings[ProtectOptions].shorten_errors):
            return None
        size = len(form.text or block.text)
        window = min(options.mask_window, _SHORTEST_WINDOW) if superseded else options.mask_window
        may_return = use.prints_files and not (superseded or options.collapse)
        window *= _FILE_WINDOWS if may_return else 1
        window = 1 if use.name in options.mask_early else window
        maskable = options.mask and use.name not in options.mask_never and self._can_get_back(block, use)
        # A pointer is short, but would hold its target in view for ever.
        maskable &= size >= options.mask_min_chars or bool(block.images or form.pointers)
        if block.error or not imaging.image_old_results or size < imaging.image_old_results_min_chars:
            renderer = None
        if age >= window and maskable:
            facts = size * options.mask_facts_percent // 100 // _FACT_CHARS_PER_TOKEN
            return Due(block, EpochAction.MASK, age - window, _STUB_TOKENS + facts)
        if age >= options.mask_window and renderer and not form.drawing:
            return Due(
                block, EpochAction.IMAGE, age - options.mask_window, renderer.rough_tokens(size) + _CAPTION_TOKENS
            )
        return None

    def _can_get_back(self, block: Block, use: Use | None) -> bool:
        """Return whether the agent could get a masked block again, by a recall or by safely repeating its call."""
        if self._context.has_shell:
            return all(image.measure() for image in block.images)  # an image that is only referred to is not at hand
        return use is not None and use.harmless

    def _note(self, block: Block, use: Use, form: Form) -> None:
        """Remember what this result means for those before it."""
        if is_unchanged_note(block, use) and not form.steps:
            self._relied_on.add(use.target)
        elif not block.error:
            self._relied_on.discard(use.target)
            self._replaced.add(use.identity)
            if use.whole_file and not form.is_cut:
                self._replaced.add(use.target)

    def _form(self, block: Block) -> Form:
        return self._applied.forms.get(block.index) or Form()


def _is_from_user(block: Block) -> bool:
    return block.kind is Kind.IMAGE or (block.kind is Kind.TEXT and not block.text.lstrip().startswith(REMINDER))


@lru_cache(128)  # each review reads the same recent turns
def _file_names(text: str) -> frozenset[str]:
    """Return the words of a text that could be the name of a file."""
    return frozenset(word.rstrip(".") for word in set(FILE_NAME.findall(text)))
