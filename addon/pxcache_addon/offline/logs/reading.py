"""Reads a log of any agent, passing over what is damaged."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, cast

import msgspec

from pxcache_addon.files.reading import JsonLines, UnreadableFile, open_binary, text_stream
from pxcache_addon.offline.logs import opencode
from pxcache_addon.offline.logs.claude_code import ClaudeCode
from pxcache_addon.offline.logs.codex import Codex
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.offline.logs.logged import Logged, Reader, decode_entry
from pxcache_addon.offline.logs.pi import Pi
from pxcache_addon.storage.zstd_binding import zstd

AGENTS = "Claude Code, Codex, opencode or pi"

_ANY_OBJECT = msgspec.json.Decoder(dict)


def is_entry(value: Any) -> bool:
    """Return whether a JSON value has the shape that the entries of all agents' logs share."""
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def reader_for(value: Any, *, keeps_text: bool) -> Reader | None:
    """Return a new reader for the agent that writes such a value into its log, or None if none does."""
    kinds: list[type[Codex | ClaudeCode | Pi]] = [Codex, ClaudeCode, Pi]
    for kind in kinds:
        if is_entry(value) and kind.writes(value):
            return kind(keeps_text=keeps_text)
    return None


def passed_over(first_damage: str, count: int) -> str:
    """Return the remark on a file with so many damaged entries."""
    others = f" with {count - 1:,} more" if count > 1 else ""
    return f"{first_damage}; it was passed over{others}, and the rest read"


class LogReading:
    """Iterates over the requests of one log. Afterwards, `agent` says whose it is, and `problem` what was wrong."""

    def __init__(self, log: Log, *, keeps_text: bool) -> None:
        self._log = log
        self._keeps_text = keeps_text
        self._reader: Reader | None = None
        self._is_empty = True
        self.failure: str | None = None  # why the log could not be read to its end
        self._damaged = 0
        self._first_damage: tuple[int, str] | None = None  # the entry's number, and the cause

    def __iter__(self) -> Iterator[Logged]:
        entries = self._messages() if self._log.is_opencodes else self._lines()
        try:
            yield from self._requests(entries)
        except UnreadableFile as error:
            self.failure = str(error)
        except zstd.ZstdError as error:
            self.failure = f"{self._log}: the zstd data is damaged ({error})"
        if self._reader:
            yield from self._reader.close()
        elif not self.failure and (self._damaged or not self._is_empty):
            self.failure = f"{self._log}: not a log of {AGENTS}"

    @property
    def agent(self) -> str:
        return self._reader.agent if self._reader else ""

    @property
    def problem(self) -> str | None:
        """Why the log could not be read to its end, or else which of its entries were passed over."""
        if self.failure:
            return self.failure
        if self._first_damage is None:
            return None
        number, cause = self._first_damage
        unit = "message" if self._log.is_opencodes else "line"
        return passed_over(f"{self._log}, {unit} {number}: {cause}", self._damaged)

    def _requests(self, entries: Iterable[tuple[int, Any]]) -> Iterator[Logged]:
        """Hand each numbered entry to the reader. One that could not be decoded comes as its error."""
        for number, entry in entries:
            self._is_empty = False
            if isinstance(entry, msgspec.ValidationError):
                self._pass_over(number, str(entry))
            elif self._reader:
                try:
                    yield from self._reader.read(entry, number)
                except (msgspec.DecodeError, RecursionError) as error:
                    self._pass_over(number, str(error))

    def _pass_over(self, number: int, cause: str, count: int = 1) -> None:
        self._damaged += count
        if self._first_damage is None or number < self._first_damage[0]:
            self._first_damage = number, cause

    def _messages(self) -> Iterator[tuple[int, Any]]:
        self._reader = opencode.Opencode(keeps_text=self._keeps_text)
        if self._log.session:
            messages = opencode.messages_in(self._log.path, self._log.session, with_parts=self._keeps_text)
        else:
            messages = opencode.messages_under(self._log.path, with_parts=self._keeps_text)
        for number, message in enumerate(messages, 1):
            if message is None:
                self._pass_over(number, "not a JSON object")
            else:
                yield number, message

    def _lines(self) -> Iterator[tuple[int, Any]]:
        with open_binary(self._log.path) as stream:
            unpacked = stream
            if self._log.path.suffix == ".zst":
                unpacked = cast(BinaryIO, zstd.ZstdFile(stream))
            lines = JsonLines(text_stream(unpacked), self._decode)
            yield from lines
        if lines.first_bad_line:
            self._pass_over(lines.first_bad_line, "not valid JSON", lines.bad_lines)

    def _decode(self, line: str) -> Any:
        """Return a line's entry, or the error if it has the wrong shape. The first telling entry chooses the reader."""
        try:
            if self._reader is None:
                self._reader = reader_for(decode_entry(_ANY_OBJECT, line), keeps_text=self._keeps_text)
            if self._reader is None:
                return None
            return decode_entry(self._reader.decoder, line)
        except msgspec.ValidationError as error:
            return error
