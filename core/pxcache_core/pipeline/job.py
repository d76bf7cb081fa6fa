"""A request, and everything at hand while its forms are decided."""

from dataclasses import dataclass, field
from functools import cached_property

from pxcache_core.assemble import Reader, View, assemble, view
from pxcache_core.cache.model import WARMTHS, Horizon, Warmth, expected_turns
from pxcache_core.check import has_oversized_image, image_problems
from pxcache_core.ledger import records
from pxcache_core.ledger.chain import digest
from pxcache_core.ledger.session import Memory, Session, Table
from pxcache_core.ledger.thread import Forms, Thread
from pxcache_core.lru import Lru
from pxcache_core.models import Model, ModelTable
from pxcache_core.pipeline.reading import Stems
from pxcache_core.prompt import Block, Kind, Prompt
from pxcache_core.settings import Settings
from pxcache_core.steps.imaging import PageCache, Painter, Room, page_style
from pxcache_core.steps.past import Past
from pxcache_core.tokens import Calibration, Estimator, Measure
from pxcache_core.tools import Toolbook, Use
from pxcache_core.wire import ANTHROPIC, Route

CALIBRATIONS = Table(b"c", Calibration, mutable=True)  # by model


@dataclass(frozen=True)
class Request:
    host: str
    path: str
    body: bytes  # decoded
    at: float  # seconds since the epoch
    signed: bool = False  # a signature covers the body
    auxiliary: bool = False  # the client says that this is a side request
    bypass: bool = False  # make no new forms


@dataclass
class Workshop:
    """What requests share. Every cache here is bounded, and losing one costs only time."""

    memory: Memory
    models: ModelTable
    tools: Toolbook
    stems: Stems = field(default_factory=Stems)
    measures: Lru[bytes, Measure] = field(default_factory=lambda: Lru(30_000))
    uses: Lru[bytes, Use] = field(default_factory=lambda: Lru(10_000))
    pages: PageCache = field(default_factory=lambda: Lru(8 * 2**20))
    pasts: Lru[bytes, Past] = field(default_factory=lambda: Lru(4_000_000))  # by characters
    touched: Lru[bytes, float] = field(default_factory=lambda: Lru(10_000))  # ledger scope -> when last marked as used


@dataclass
class Job:
    shop: Workshop
    session: Session
    request: Request
    route: Route
    prompt: Prompt
    thread: Thread
    model: Model
    settings: Settings

    def expect_lookups(self) -> None:
        """Those of the properties below, which then take one trip to the ledger."""
        self.session.expect(CALIBRATIONS, self.model.name.encode())
        self.session.expect(WARMTHS, self.thread.parent_key)
        self.session.expect(records.CONFIRMED, self.confirmation_key)

    @cached_property
    def estimator(self) -> Estimator:
        calibration = self.session.get(CALIBRATIONS, self.model.name.encode()) or Calibration()
        return Estimator(self.model, calibration, self.shop.measures)

    @cached_property
    def uses(self) -> dict[int, Use]:
        """What the call behind each result does, by the result's index."""
        keys = self.thread.chain.keys
        calls = {index: call for index in keys if (call := self.prompt.blocks[index].call)}
        known = self.shop.uses.get_many(keys[index] for index in calls)
        for index, call in calls.items():
            if keys[index] not in known:
                known[keys[index]] = self.shop.tools.use(call)
                self.shop.uses.put(keys[index], known[keys[index]])
        return {index: known[keys[index]] for index in calls}

    @cached_property
    def frozen(self) -> int:
        """How many blocks stand ahead of bound thinking, and so must not change."""
        if not self.thread.is_bound:
            return 0
        # In the other formats each gateway carries signed thinking in a field of its own, so any reply may hold some.
        native = self.route.wire is ANTHROPIC
        signed = (
            b for b in reversed(self.prompt.blocks) if (b.kind is Kind.THINKING if native else b.role == "assistant")
        )
        return next((block.index + 1 for block in signed), 0)

    @cached_property
    def warmth(self) -> Warmth | None:
        """What the previous request left in the provider's cache, if its reply was seen."""
        return self.session.get(WARMTHS, self.thread.parent_key) if self.thread.parent_key else None

    @cached_property
    def horizon(self) -> Horizon:
        rules = self.model.cache
        marker = next((b.marker for b in reversed(self.prompt.blocks) if b.marker), self.prompt.marker)
        turns = self.settings.expected_turns or expected_turns(self.prompt.blocks[-1].turn)
        return Horizon(rules.read, rules.write_price(marker.lifetime if marker else ""), turns)

    @cached_property
    def takes_markers(self) -> bool:
        wire, host = self.route.wire, self.model.host
        accepted = wire.takes_markers or (host.chat_markers and wire.name == "chat")
        return accepted and host.takes_new_fields and self.model.cache.kind == "explicit"

    @cached_property
    def confirmation_key(self) -> bytes:
        return digest(self.request.host, self.model.name)

    @cached_property
    def _sees_images(self) -> bool:
        """A gateway may serve some other model under this name, and drop images without a word."""
        if self.model.vision is None:
            return False
        return self.model.host.trusts_model_id or bool(self.session.get(records.CONFIRMED, self.confirmation_key))

    @cached_property
    def reader(self) -> Reader:
        vision, wire = self.model.vision, self.route.wire
        reads_pages = self._sees_images or (vision is not None and self.frozen > 0)
        inline = wire.images_in_results and (vision is None or vision.in_results)
        return Reader(wire, reads_pages, inline, has_history=self.thread.resumed is not None)

    def apply(self, forms: Forms) -> tuple[View, list[Block]]:
        """The forms in force, and the blocks that they give."""
        chain, reader = self.thread.chain, self.reader
        seen = view(self.prompt, chain, forms, reader)
        blocks = assemble(self.prompt, chain, forms, seen, reader)
        if reader.reads_pages and not self._has_room_for(blocks):
            # The client has added images of its own, or the model has changed: text is the only way to fit.
            reader = Reader(reader.wire, False, False, reader.has_history)
            seen = view(self.prompt, chain, forms, reader)
            blocks = assemble(self.prompt, chain, forms, seen, reader)
        return seen, blocks

    def _has_room_for(self, blocks: list[Block]) -> bool:
        """The limits on number and bytes are cautious: to pass them is a risk, to void thinking a sure refusal."""
        if self.frozen:
            return not has_oversized_image(blocks, self.model)
        return not any(image_problems(blocks, self.model))

    def painter(self, sent: list[Block]) -> Painter | None:
        """None where no new pages may be drawn. `sent` is what already goes out."""
        vision, resumed = self.model.vision, self.thread.resumed
        if vision is None or not self._sees_images or not (vision.reading_published or self.settings.image_all_models):
            return None
        try:
            page_style(vision, self.settings)
        except ValueError:  # the user's columns do not fit on this model's pages
            return None
        earlier = (resumed.images, resumed.image_bytes) if resumed else (0, 0)
        room = Room.beside([image for block in sent for image in block.images], vision, earlier)
        return Painter(vision, self.settings, self.estimator, self.horizon, room, self.shop.pages)
