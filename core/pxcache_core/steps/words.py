"""The strings that a request already holds as text, which a fact sheet need not repeat."""

import re
from collections.abc import Iterable

_RUN = re.compile(r"[\w./-]{3,}")
FILE_NAME = re.compile(r"[\w.-]+")  # a run of the characters that one part of a path may hold


class Words:
    """Texts are only split once something is looked up: most conversations never draw a page."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._unread = list(texts)
        self._words: set[str] = set()

    def add(self, text: str) -> None:
        self._unread.append(text)

    def copy(self) -> "Words":
        twin = Words(self._unread)
        twin._words = set(self._words)
        return twin

    def __contains__(self, word: object) -> bool:
        while self._unread:
            for run in set(_RUN.findall(self._unread.pop())) - self._words:
                self._words.update(
                    (run, run.rstrip("."), "/".join(run.rsplit("/", 2)[-2:]), *run.replace("/", ".").split("."))
                )
        return word in self._words
