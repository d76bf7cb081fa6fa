"""A session with Aider, which has no tools: what the user types, and what the scripted model says to it."""

from collections import deque
from typing import Any

from pxcache_addon.demo import Reply

from .play import NEW_LINE, OLD_LINE

_EDIT = f"shop/refunds.py\n```python\n<<<<<<< SEARCH\n{OLD_LINE}\n=======\n{NEW_LINE}\n>>>>>>> REPLACE\n```"
_TOPICS = ("margin", "weight", "discount", "balance", "quantity", "fee")


def _questions(topics: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(f"How is the {topic} rounded?", f"The {topic} is rounded once, to the cent.") for topic in topics]


# Each line that is typed, with the model's answer, or "" for one of Aider's own commands.
_SESSION = [
    ("/read-only shop/prices.py shop/orders.py", ""),
    ("/add shop/refunds.py", ""),
    ("/run sh test.sh 0", ""),
    ("Refunds are a cent short. Why?", "They are rounded half to even."),
    *_questions(_TOPICS[:3]),
    ("Fix it.", f"This rounds half up.\n\n{_EDIT}"),
    *_questions(_TOPICS[3:]),
    ("/add shop/taxes.py", ""),
    *_questions(_TOPICS),
]


class Model:
    """Gives the next answer, whatever it is sent. `threads` notes each request that it answered."""

    prompts = ("".join(f"{typed}\n" for typed, _ in _SESSION),)

    def __init__(self) -> None:
        self.threads: dict[int, str] = {}  # by the id of the provider's exchange
        self.lines = {"main": deque(Reply(answer) for _, answer in _SESSION if answer)}

    def __call__(self, exchange: Any) -> Reply:
        if "SEARCH/REPLACE" not in str(exchange.body["system"]):  # a small model is asked to shorten the history
            self.threads[id(exchange)] = "summary"
            return Reply("I ran the tests, and asked you why refunds are a cent short.")
        self.threads[id(exchange)] = "main"
        return self.lines["main"].popleft() if self.lines["main"] else Reply("There is nothing more to do.")
