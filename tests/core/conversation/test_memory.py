"""What is no longer needed leaves memory at once, without waiting for the garbage collector."""

import gc
import sys
from dataclasses import replace
from types import FunctionType, ModuleType
from weakref import ref

import pytest

from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.prompt.usage import Reply
from pxcache_core.store.interface import MemoryLedger
from pxcache_core.store.table import tenant_prefix
from tests.fakes.driver import Driver
from tests.fakes.work import WORDY, busy, passes, read, run, source

PRIVATE = "what-only-ann-has-said"


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("without_collector")
@pytest.mark.parametrize(
    ("profile", "lines"),
    [("balanced", 25), ("balanced", 1000), ("balanced", 5000), ("max", 25)],
    ids=["small turns", "large turns", "turns too large to parse in a hurry", "pages"],
)
def test_a_request_is_freed_once_its_conversation_has_gone_on(profile, lines):
    driver = Driver(profile=profile)
    requests = []
    for step in busy(WORDY, 3, lines).steps():
        exchange = driver.prepare(step)
        driver.engine.settle(exchange, Outcome(f"event {len(requests)}", Reply(), 200))
        requests.append(ref(exchange.request))
    assert [request() is None for request in requests] == [True, True, True, False]


def texts_reachable_from(*roots):
    """Yield every string and byte string that these objects hold, other than through code or the ledger."""
    waiting = list(roots)
    seen = set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType | MemoryLedger):
            continue
        seen.add(id(value))
        if isinstance(value, str | bytes):
            yield value
        elif isinstance(value, dict):
            if "__builtins__" not in value:
                waiting += [*value, *value.values()]
        else:
            waiting += gc.get_referents(value)
            waiting += [getattr(value, name) for name in getattr(type(value), "__struct_fields__", ())]


def holds_private_text(engine):
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("pxcache_core")]
    members = [member for module in modules for name, member in vars(module).items() if not name.startswith("__")]
    return any(PRIVATE in str(text) for text in texts_reachable_from(engine, *members))


def test_forgetting_a_tenant_leaves_none_of_their_text_in_memory():
    talk = replace(WORDY, system=WORDY.system + PRIVATE, tools=(replace(WORDY.tools[0], description=PRIVATE),))
    for turn in range(3):
        talk = read(talk, f"{PRIVATE}.py", source(turn) + PRIVATE)
        talk = run(talk, f"pytest -v {PRIVATE}", f"{passes(turn)}\n{PRIVATE}", text=PRIVATE)
        talk = talk.assistant(PRIVATE).user(PRIVATE)
    driver = Driver(mask_window=2, expected_turns=50)
    driver.flags = {"tenant": "ann"}
    driver.play(talk)
    assert holds_private_text(driver.engine)
    driver.engine.forget(tenant_prefix("ann"))
    assert not holds_private_text(driver.engine)
