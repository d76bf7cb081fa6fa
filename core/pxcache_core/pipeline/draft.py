"""The forms of one request while they are being decided, and what is new among them."""

from dataclasses import dataclass, field

from pxcache_core.ledger.records import Form
from pxcache_core.ledger.thread import Forms
from pxcache_core.settings import Step
from pxcache_core.steps.imaging import recovery_id
from pxcache_core.steps.past import Past


@dataclass
class Draft:
    forms: Forms
    told: dict[str, str] = field(default_factory=dict)
    fresh: dict[int, Form] = field(default_factory=dict)  # by block index
    steps: set[Step] = field(default_factory=set)
    new_head: bool = False
    new_note: bool = False
    new_epoch: bool = False
    no_epoch: str = ""  # why there is none
    originals: dict[str, str] = field(default_factory=dict)  # by recovery id
    past: Past | None = None  # up to the newest block

    @classmethod
    def on_top_of(cls, sent: Forms) -> "Draft":
        return cls(Forms(dict(sent.blocks), sent.head, list(sent.notes), list(sent.epochs)))

    def record(self, forms: dict[int, Form]) -> None:
        self.fresh |= forms
        self.forms.blocks |= forms

    def keep_original(self, text: str) -> None:
        if text:
            self.originals[recovery_id(text)] = text
