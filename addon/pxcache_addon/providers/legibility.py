"""A reading test: full pages of random strings, a question about some of them, and the count of exact answers."""

import base64
import json
import random
import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import get_args

from pxcache_core import formats
from pxcache_core.catalog.models import Model, Vision
from pxcache_core.costs.tokens import count
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.bad_input import BadInput
from pxcache_core.prompt.blocks import Image
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Reply
from pxcache_core.typeset.layout import lay_out, legend
from pxcache_core.typeset.pages import draw
from pxcache_core.typeset.style import Font, PageStyle

FONTS: tuple[Font, ...] = get_args(Font)  # densest first

_ASKED_PER_PAGE = 10
_VALUE_CHARS = 12
_ALPHABETS = ("0123456789abcdef", string.digits, string.ascii_letters + string.digits)
_SHORTEST_RECORD = 24
_MOST_OUTPUT_TOKENS = 8192  # room for a model that thinks first
# Names are made of plain words, so that a wrong answer shows a misread value and not a name that was not found.
_LOOKS = "amber brave calm dusty eager fancy giant happy icy jolly keen lucky merry noble proud quiet rapid silent"
_PLACES = "city desert field garden harbor island jungle lake meadow ocean river valley"
_ANIMALS = "badger camel dolphin eagle ferret goose horse lizard monkey otter parrot rabbit spider tiger walrus zebra"
_NAMES = [f"{a}_{b}_{c}" for a in _LOOKS.split() for b in _PLACES.split() for c in _ANIMALS.split()]


@dataclass(frozen=True)
class Sheet:
    """One full page, and the values to ask for by name."""

    style: PageStyle
    png: bytes
    size: tuple[int, int]
    chars: int
    asked: dict[str, str]

    @property
    def question(self) -> str:
        return (
            f"The image shows a settings file. {legend(self.style)} A row may end inside a word. "
            f"Copy the exact value of each of these settings, one a line, as name = value:\n" + "\n".join(self.asked)
        )


@dataclass
class Score:
    """How one model read one font."""

    font: Font
    asked: int = 0
    exact: int = 0
    refusals: int = 0
    page_chars: int = 0
    _page_tokens: list[int] = field(default_factory=list)

    def add(self, sheet: Sheet, reply: Reply) -> None:
        words = set(re.findall(r"[A-Za-z0-9]+", "".join(reply.text)))
        self.asked += len(sheet.asked)
        self.exact += sum(value in words for value in sheet.asked.values())
        self.refusals += reply.refused
        self.page_chars = sheet.chars
        if reply.usage.input is not None:
            self._page_tokens.append(max(reply.usage.input - count(sheet.question), 0))

    @property
    def recall(self) -> float:
        return self.exact / self.asked

    @property
    def page_tokens(self) -> int | None:
        """Return the tokens billed for a page, without the question."""
        return max(self._page_tokens, default=None)


def make_sheet(style: PageStyle, chance: random.Random) -> Sheet:
    """Render a page of random records. Raises BadInput if none fits."""
    room = style.row_length(style.width) * (style.column_height // style.cell[1])
    names = chance.sample(_NAMES, min(room // _SHORTEST_RECORD, len(_NAMES)))
    records = [
        (name, "".join(chance.choices(_ALPHABETS[at % len(_ALPHABETS)], k=_VALUE_CHARS)))
        for at, name in enumerate(names)
    ]
    lines: list[str] = []
    for name, value in records:
        line = f'{name} = "{value}"\n'
        room -= len(line)
        if room < 0:
            break
        lines.append(line)
    if not lines:
        raise BadInput(f"a page of {style.width}x{style.height} px is too small for a reading test")
    text = "".join(lines)
    layout = lay_out(text, style)
    asked = chance.sample(records[: len(lines)], min(_ASKED_PER_PAGE, len(lines)))
    return Sheet(style, draw(layout)[0], layout.sizes[0], len(text), dict(asked))


def _style_of(model: Model, font: Font) -> PageStyle:
    return replace((model.vision or Vision()).style(), font=font)


def request_body(sheet: Sheet, model: str, wire: Wire) -> Json:
    """Return the request that shows a model the page and asks for its values."""
    parts = [wire.image_part(Image(base64.b64encode(sheet.png).decode())), wire.text_part(sheet.question)]
    body = {wire.messages_key: [{"role": "user", wire.parts_key: parts}]}
    extras: dict[Wire, Json] = {
        formats.ANTHROPIC: {"model": model, "max_tokens": _MOST_OUTPUT_TOKENS},
        formats.CHAT: {"model": model},
        formats.RESPONSES: {"model": model, "store": False},
    }
    return extras.get(wire, {}) | body


def measure(model: Model, pages: int, chance: random.Random, ask: Callable[[Sheet], Reply]) -> list[Score]:
    """Return a score for each font, after having `ask` put so many pages in it before the model."""
    scores = [Score(font) for font in FONTS]
    for score in scores:
        for _ in range(pages):
            sheet = make_sheet(_style_of(model, score.font), chance)
            score.add(sheet, ask(sheet))
    return scores


def densest_passing(scores: Iterable[Score], least_recall: float) -> Score | None:
    return next((score for score in scores if score.recall >= least_recall), None)


def table_entry(model: Model, score: Score) -> str:
    """Return the models.toml entry that turns on imaging for `model` in the scored font."""
    lines = [f"[models.{json.dumps(model.name)}]"]
    lines += [f'vision.font = "{score.font}"', "vision.reading_published = true"]
    if model.vision is None:
        lines.append("vision.patch_tokens = 0")
        if score.page_tokens:
            lines.append(f"vision.base_tokens = {score.page_tokens}  # as billed for a full page")
        else:
            lines.append("vision.base_tokens = 1600  # a guess: put the provider's price for an image here")
    return "\n".join(lines)
