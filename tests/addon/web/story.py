"""A generated task for the page to show. With the option `image_results`, every fourth output is imaged."""

from dataclasses import replace

from tests.fakes import work
from tests.fakes.conversation import Conversation, Results

RULES = "You are a careful coding agent.\n" + "\n".join(f"Rule {n}: {work.source(n, 1).strip()}" for n in range(220))
TRIMMED = "[output trimmed by the client]"


def task(ask, turns, seed=0):
    talk = Conversation(system=RULES).user(ask)
    for at in range(seed, seed + turns):
        if at % 4 == 1:
            talk = work.run(talk, f"pytest -x tests/test_batch_{at}.py", work.log(at, 150))
        else:
            talk = work.read(talk, f"src/orders/part_{at}.py", work.source(at, 40 + at * 37 % 70))
    return talk


def dated(talk, day):
    """With a clock line, which pxcache repairs."""
    return replace(talk, system=f"Today is 2027-01-{day}.\n{talk.system}")


def trimmed(talk, message):
    """The client has cut lines out of the result in that message."""
    (result,) = talk.turns[message].results
    lines = result.text.split("\n")
    shorter = Results((replace(result, text="\n".join([*lines[:3], TRIMMED, *lines[20:]])),))
    return replace(talk, turns=(*talk.turns[:message], shorter, *talk.turns[message + 1 :]))
