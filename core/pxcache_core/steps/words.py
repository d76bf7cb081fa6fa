"""The names and paths that a request already holds as text, which a fact sheet need not repeat."""

import sys
from collections.abc import Iterable

from pxcache_core.rendering.facts import words_of

NAME_BYTES = 64  # that Python takes for a short string


def file_name_parts(text: str) -> list[str]:
    """Return the runs of those characters that one part of a path may hold."""
    return words_of(text, ".-")


class Words:
    """A set of the words of some texts. A path stands for itself, for its last two parts and for each of its names.

    The texts are split only when a word is looked up, because most conversations never need that.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._unread = list(texts)
        self._unread_chars = sum(map(len, self._unread))
        self._words: set[str] = set()

    @property
    def size(self) -> int:
        """Its bytes in memory, with the texts that it keeps alive."""
        return self._unread_chars + sys.getsizeof(self._words) + len(self._words) * NAME_BYTES

    def add(self, text: str) -> None:
        self._unread.append(text)
        self._unread_chars += len(text)

    def copy(self) -> "Words":
        twin = Words(self._unread)
        twin._words = set(self._words)
        return twin

    def catch_up(self) -> None:
        """Split the new texts ahead of the next lookup, if words have been looked up before."""
        if self._words:
            self._read()

    def __contains__(self, word: object) -> bool:
        if self._unread:
            self._read()
        return word in self._words

    def _read(self) -> None:
        new: set[str] = set()
        for text in self._unread:
            new.update(words_of(text, "./-"))
        compound = [word for word in new if "." in word or "/" in word]
        self._words |= new
        self._words.update([word.rstrip(".") for word in compound])
        self._words.update(["/".join(word.rsplit("/", 2)[1:]) for word in compound if word.count("/") > 1])
        self._words.update(" ".join(compound).replace("/", " ").replace(".", " ").split())
        self._unread = []
        self._unread_chars = 0
