"""No text that one conversation sent goes out in another's request."""

import json
import random
import re
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from pxcache_core.conversation.proof import is_random
from tests.fakes.conversation import ALL_FORMATS, Assistant, Conversation, Result, Results, random_id
from tests.fakes.driver import BOUND, DAY, Driver, reply_to
from tests.fakes.ledgers import OpenLedger
from tests.fakes.script import Call, Reply, Status
from tests.fakes.work import WORDY, busy, log, passes, prose, run

every_format = pytest.mark.parametrize("wire_format", ALL_FORMATS)
LONG = passes(1)
ESSAY = prose("essay", 8)


def patient(name, talk=None):
    """With a branch of that name in a working directory that all share, which a proven parent may pass on."""
    return replace(
        talk or Conversation().user("hello"), system=f"<env>\nWorking directory: /app\nBranch: {name}\n</env>"
    )


def restored(name, reply):
    return patient(name).assistant(reply).user("What now?")


@every_format
@pytest.mark.parametrize("credential", ["A", "B"], ids=["one key", "two keys"])
@pytest.mark.parametrize("reply", ["Hi!", "Good day."], ids=["same reply", "other reply"])
def test_a_restored_chat_gets_no_head_note_or_pack_of_a_stranger(wire_format, credential, reply):
    driver = Driver(wire_format, context_pack=lambda: "Alice's files", move_environment=True)
    driver.send(patient("Alice"), Reply("Hi!"), credential="A")
    driver.configure("lossless", breakpoints=False)
    assert driver.send(restored("Bob", reply), credential=credential).untouched


@every_format
@pytest.mark.parametrize(("credential", "inherits"), [("A", True), ("B", False)])
def test_long_replies_prove_a_parent_only_under_its_credential(wire_format, credential, inherits):
    driver = Driver(wire_format)
    driver.send(patient("Alice"), Reply(ESSAY), credential="A")
    assert ("Alice" in driver.send(restored("Bob", ESSAY), credential=credential).text) is inherits


def test_short_replies_add_up_to_proof():
    driver, talk, names = Driver(), Conversation().user("hello"), []
    for turn in range(5):
        reply = f"{turn}{'x' * 199}"
        names.append(re.findall(r"Branch: (\w+)", driver.send(patient(f"N{turn}", talk), Reply(reply)).text))
        talk = talk.assistant(reply).user("Go on.")
    assert names == [["N0"], ["N1"], ["N2"], ["N2", "N3"], ["N2", "N3", "N4"]]


def test_a_reply_that_two_conversations_got_stops_being_proof():
    driver = Driver()
    for name in ("Alice", "Bob"):
        driver.send(patient(name), Reply(ESSAY))
        driver.send(restored(name, ESSAY), Reply("Rest."))
    assert "Alice" not in driver.send(restored("Bob again", ESSAY).assistant("Rest.").user("Why?")).text


@every_format
@pytest.mark.parametrize(("ident", "inherits"), [(random_id(1), True), ("call_1", False)])
def test_a_random_call_id_proves_a_parent_across_a_change_of_credential(wire_format, ident, inherits):
    driver, call = Driver(wire_format), Call(ident, "Bash", {"command": "ls"})
    driver.send(patient("Alice"), Reply(calls=(call,)), credential="old")
    talk = patient("Bob").then(Assistant(calls=(call,), signature="other"), Results((Result(call, "a.py"),)))
    assert ("Alice" in driver.send(talk, credential="new").text) is inherits


def test_a_request_with_the_words_and_head_of_a_repaired_one_gets_its_own_head():
    driver = Driver(breakpoints=False)
    driver.send(patient("Alice"), Reply(ESSAY))
    assert "Alice" in driver.send(restored("Nobody", ESSAY)).text
    assert driver.send(restored("Nobody", "Hi!")).untouched


def test_a_counter_names_a_stored_response_only_under_its_credential():
    driver = Driver("responses")
    first = driver.send(patient("Alice"), Reply("Hi!"), credential="A").seen.response["id"]
    assert b"Alice" not in driver.prepare(restored("Bob", "Hi!"), previous_response_id=first, credential="B").body
    assert b"Alice" in driver.prepare(restored("Bob", "Hi!"), previous_response_id=first, credential="A").body


@pytest.mark.parametrize(
    "ident",
    ["toolu_01Ammtc8StHDsz3nxqWDoK4D", "call_ztbxGlsMpczBygT2", "D681PevKs", "3f2b8c1e-0a4d-4e6f-9b7a-5c1d2e3f4a5b"],
)
def test_ids_that_are_random(ident):
    assert is_random(ident)


@pytest.mark.parametrize(
    "ident",
    [
        "call_1",
        "toolu_01",
        "call_12_3",
        "toolu01000000000000000000123",
        "functions.Read:0",
        "call_20261227103015987",
        "",
    ],
)
def test_ids_that_are_not(ident):
    assert not is_random(ident)


def numbered_calls(talk, *uses, thinking=None):
    """With ids that count, as some servers give them, so that two runs meet the same keys."""
    calls = [Call(f"call_{len(talk.turns)}_{at}", "Bash", {"command": use[0]}) for at, use in enumerate(uses)]
    results = tuple(Result(call, use[1]) for call, use in zip(calls, uses, strict=True))
    return talk.then(Assistant(calls=tuple(calls), thinking=thinking), Results(results))


def test_a_second_run_that_makes_two_calls_keeps_its_own_head():
    driver = Driver(profile="max")
    assert driver.play(numbered_calls(WORDY, ("ls", "a.py")))[-1].pictures
    driver.configure("lossless")
    driver.model = BOUND
    second = numbered_calls(WORDY, ("ls", "a.py"), ("pwd", "/app"), thinking="Both.")
    opening = driver.send(WORDY, reply_to(WORDY, second))
    assert driver.send(second).extends(opening)


@every_format
@pytest.mark.parametrize("first", ["balanced", "max"])
@pytest.mark.parametrize("second", ["lossless", "observe", "bypass"])
def test_a_second_run_gets_none_of_the_first_ones_forms(wire_format, first, second):
    def task(name):
        call = Call(random_id(name), "Bash", {"command": "pytest -v"})
        return WORDY.then(Assistant(calls=(call,)), Results((Result(call, LONG),)))

    driver = Driver(wire_format, first)
    assert driver.play(task("first"))[-1].results != [LONG]
    driver.configure(first if second == "bypass" else second)
    talk = task("second")
    for step in talk.steps():
        sent = driver.send(step, reply_to(step, talk), bypass=second == "bypass")
        assert WORDY.system in sent.text
        assert not sent.pictures
    assert sent.results == [LONG]


def test_an_opening_gets_its_own_pack_even_while_its_twin_is_under_way():
    driver = Driver(context_pack=lambda: "Alice's files")
    driver.send(WORDY, Status(529))
    driver.configure("balanced", context_pack=lambda: "Bob's files")
    assert re.findall(r"\w+'s files", driver.send(WORDY).text) == ["Bob's files"]


def test_the_caption_of_an_epochs_pages_names_nothing_of_another_conversation():
    def talk(secret):
        parts = busy(WORDY, 4, 40).assistant("Done.").user("More.")
        return busy(run(parts, "make", log(7, 40), text=f"See /home/{secret}/notes.txt"), 6, 40)

    driver = Driver(profile="lossless", collapse=True, mask_window=3, expected_turns=1)
    assert len(driver.send(talk("alice")).event.epoch.chunks) == 2
    assert "alice" not in driver.send(talk("bob")).text


@every_format
def test_tenants_share_no_record(wire_format):
    driver, talk = Driver(wire_format, ledger=OpenLedger(), keep_originals=True), run(WORDY, "pytest -v", LONG)
    assert driver.send(talk, tenant="a").results != [LONG]
    before = set(driver.ledger.records)
    driver.configure("observe")
    sent = driver.send(talk, tenant="b")
    assert (sent.untouched, sent.event.relation) == (True, "new")
    assert len({key[:17] for key in before}) == 1
    assert driver.send(talk, tenant="a").results != [LONG]


MCP = {"type": "mcp", "server_label": "docs", "server_url": "https://mcp.example/SECRET/sse"}
WITH_CREDENTIALS = {
    "mcp": ("responses", MCP | {"authorization": "SECRET", "headers": {"X-Key": "SECRET"}}),
    "shell": (
        "responses",
        {"type": "shell", "environment": {"network_policy": {"domain_secrets": [{"value": "SECRET"}]}}},
    ),
    "chat": ("chat", MCP | {"headers": {"Authorization": "SECRET"}}),
    "anthropic": ("anthropic", {"type": "mcp_toolset", "name": "docs", "authorization_token": "SECRET"}),
    "gemini mcp": ("gemini", {"mcpServers": [{"streamableHttpTransport": {"headers": {"k": "SECRET"}}}]}),
    "gemini key": (
        "gemini",
        {"retrieval": {"externalApi": {"authConfig": {"apiKeyConfig": {"apiKeyString": "SECRET"}}}}},
    ),
}


@pytest.mark.parametrize("profile", ["lossless", "max"])
@pytest.mark.parametrize(("wire_format", "tool"), WITH_CREDENTIALS.values(), ids=WITH_CREDENTIALS)
def test_a_tools_credentials_go_out_as_they_are_now_and_are_never_stored(wire_format, tool, profile):
    driver, talk = Driver(wire_format, profile, ledger=OpenLedger()), busy(WORDY, 2)
    for number, step in enumerate(talk.steps()):
        own = json.loads(json.dumps(tool).replace("SECRET", f"s3cr3t{number}").replace(f"s3cr3t{number}/", "s3cr3t/"))
        place = 0 if number % 2 and wire_format != "gemini" else 99  # the tools' order drifts too
        sent = driver.send(step, reply_to(step, talk), edit=lambda body: body["tools"].insert(place, own))  # noqa: B023
        assert {name: sent.body["tools"][-1][name] for name in own} == own
        assert sent.event.warnings == []
    assert not any(b"s3cr3t" in value for value in driver.ledger.records.values())


def test_credentials_in_a_tool_that_arrives_later_are_not_stored():
    driver = Driver("responses", ledger=OpenLedger())
    for label in ("one", "two"):
        found = {"type": "tool_search_output", "tools": [MCP | {"authorization": "s3cr3t", "server_label": label}]}
        sent = driver.send(busy(WORDY, 1), edit=lambda body: body["input"].insert(1, found))  # noqa: B023
    assert sent.event.divergence
    assert not any(b"s3cr3t" in value for value in driver.ledger.records.values())


# Many users at once


_PRIVATE = re.compile(r"private_(\d+)")
_PERSONAL = re.compile(r"personal_(\d+)")
DETAILS = [
    "Working directory: /app\nSession ID: {}",
    "Working directory: /home/{}",
    "Working directory: /app\nGit user: {}",
]


class User:
    """All that is a user's own holds their number. Their openings, short replies, ids and results are common to all.

    Their system prompt has a clock, a branch, and a session id, working directory or git user that is theirs alone.
    What it holds is marked `personal`, since no transcript passes that on.
    """

    def __init__(self, number, driver, credential, details):
        self.number = number
        self.driver = driver
        self.credential = credential
        self.details = details
        self.asked = 0
        self.talk = replace(WORDY, turns=()).user("hello")

    def take_over(self, other):
        """Go on from a transcript that another user has shared."""
        self.talk = other.talk

    def get_cached_reply(self, other):
        """Begin a new chat, to which the application gives the long reply that it has cached from another user's."""
        self.driver.configure("balanced")
        opening = replace(WORDY, turns=()).user(f"Question {other.number}.{other.asked}")
        answered = opening.assistant(ESSAY).user("Go on.")
        other.send(opening, Reply(ESSAY))
        self.credential = other.credential
        self.send(answered, Reply("Hi!"))
        self.talk = answered.assistant("Hi!").user("More.")

    def move(self, pick):
        own, kind = f"private_{self.number}", pick.choice(["short", "short", "counted", "counted", "random", "long"])
        if kind in ("short", "long"):
            after = self.talk.assistant("Hi!" if kind == "short" else f"/{own}_essay {ESSAY}").user("Go on.")
        elif kind == "counted":
            after = numbered_calls(self.talk, *[("make", log(1, 40))] * pick.randint(1, 2))
        else:
            after = run(self.talk, f"make {own}_{self.asked}", log(2, 40))
        if pick.random() < 0.8:  # otherwise the turn took place elsewhere, as in a restored chat
            pack = pick.choice([None, lambda: f"personal_{self.number}_pack"])
            options = {"mask_window": 1, "expected_turns": 50, "move_environment": pick.random() < 0.2}
            self.driver.configure(pick.choice(["lossless", "max"]), context_pack=pack, **options)
            self.send(self.talk, reply_to(self.talk, after) if pick.random() < 0.9 else Status(529))
        self.talk = after

    def send(self, talk, action):
        self.asked += 1
        details = self.details.format(f"personal_{self.number}")
        branch = f"personal_{self.number}_{self.asked}"
        environment = f"<env>\n{details}\nBranch: {branch}\nCurrent time: 10:{self.asked:02}\n</env>"
        own = replace(talk, system=f"{WORDY.system}\n{environment}")
        sent = self.driver.send(own, action, credential=self.credential)
        sent_by_client = {str(self.number), *_PRIVATE.findall(sent.exchange.request.body.decode())}
        assert set(_PRIVATE.findall(sent.seen.raw.decode())) <= sent_by_client
        assert set(_PERSONAL.findall(sent.seen.raw.decode())) <= {str(self.number)}


@every_format
@pytest.mark.parametrize("details", DETAILS)
@settings(
    max_examples=2,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers())
def test_no_request_holds_a_string_that_its_own_client_never_sent(wire_format, details, seed):
    pick, driver = random.Random(seed), Driver(wire_format)
    users = [User(number, driver, pick.choice("AB"), details) for number in range(8)]
    for _ in range(32):
        user, other = pick.sample(users, 2)
        start = pick.choice([user.take_over, user.get_cached_reply, None, None, None, None])
        if start:
            start(other)
        user.move(pick)
        if pick.random() < 0.1:
            driver.restart()
            driver.clock.advance(DAY)
