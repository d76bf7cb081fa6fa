"""Reads a log of any agent, passing over what is damaged or unknown."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, TextIO, cast

import msgspec

from pxcache_addon.files.reading import JsonLines, UnreadableFile, json_documents, open_binary, text_stream
from pxcache_addon.offline.logs import opencode_storage
from pxcache_addon.offline.logs.claude_code import ClaudeCode
from pxcache_addon.offline.logs.codex import Codex
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.offline.logs.gemini import GeminiCli
from pxcache_addon.offline.logs.logged import Logged, Reader, Ties, decode_entry
from pxcache_addon.offline.logs.opencode import Opencode
from pxcache_addon.offline.logs.pi import Pi
from pxcache_addon.offline.passed_over import UNKNOWN_USAGE, Omissions, holds_usage
from pxcache_addon.storage.zstd_binding import zstd
from pxcache_core.prompt.jsonio import as_bytes, try_parse

AGENTS = "Claude Code, Codex, Gemini CLI, opencode or pi"

_ANY_OBJECT = msgspec.json.Decoder(dict)


def is_entry(value: Any) -> bool:
    """Return whether a JSON value has the shape of an entry in an agent's log."""
    return isinstance(value, dict) and (isinstance(value.get("type"), str) or GeminiCli.writes(value))


def reader_for(value: Any, *, keeps_text: bool) -> Reader | None:
    """Return a new reader for the agent that writes such a value into its log, or None if none does."""
    kinds: list[type[GeminiCli | Opencode | Codex | ClaudeCode | Pi]] = [GeminiCli, Opencode, Codex, ClaudeCode, Pi]
    for kind in kinds:
        if is_entry(value) and kind.writes(value):
            return kind(keeps_text=keeps_text)
    return None


def entries_in(document: Any) -> list[Any] | None:
    """Return the entries of a log that is one JSON document, or None if the document is no such log."""
    if not isinstance(document, dict) or not isinstance(document.get("messages"), list):
        return None
    return Opencode.entries_in(document) or GeminiCli.entries_in(document)


def hides_usage(reader: Reader | None, entry: Any, text: str) -> bool:
    """Return whether an entry, which has this JSON text, holds token counts that its reader does not know of."""
    return not (reader and reader.accounts_for(entry)) and holds_usage(text)


class LogReading:
    """Iterates over the requests of one log. Afterwards, `agent` says whose it is, and `problem` what was wrong."""

    def __init__(self, log: Log, *, keeps_text: bool) -> None:
        self._log = log
        self._keeps_text = keeps_text
        self._reader: Reader | None = None
        self._is_empty = True
        self._omissions = Omissions(str(log), "line")
        self.failure: str | None = None  # why the log could not be read to its end

    def __iter__(self) -> Iterator[Logged]:
        entries = self._stored_entries() if self._log.is_opencodes else self._file_entries()
        try:
            yield from self._requests(entries)
        except UnreadableFile as error:
            self.failure = str(error)
        except zstd.ZstdError as error:
            self.failure = f"{self._log}: the zstd data is damaged ({error})"
        if self._reader:
            yield from self._reader.close()
        elif not self.failure and (self._omissions.count or not self._is_empty):
            self.failure = f"{self._log}: not a log of {AGENTS}"

    @property
    def agent(self) -> str:
        return self._reader.agent if self._reader else ""

    @property
    def ties(self) -> Ties:
        return self._reader.ties if self._reader else Ties()

    @property
    def problem(self) -> str | None:
        """Why the log could not be read to its end, or else what of it was passed over."""
        unaccounted = self._reader and self._reader.unaccounted()
        return self.failure or self._omissions.remark or (f"{self._log}: {unaccounted}" if unaccounted else None)

    def _requests(self, entries: Iterator[tuple[int, Any]]) -> Iterator[Logged]:
        """Hand each numbered entry to the reader. One that cannot be used comes as its error."""
        for number, entry in entries:
            self._is_empty = False
            if isinstance(entry, msgspec.ValidationError):
                self._omissions.add(number, str(entry))
            elif self._reader:
                try:
                    yield from self._reader.read(entry, number)
                except (msgspec.DecodeError, RecursionError) as error:
                    self._omissions.add(number, str(error))

    def _stored_entries(self) -> Iterator[tuple[int, Any]]:
        log = self._log
        self._reader = reader = Opencode(keeps_text=self._keeps_text)
        self._omissions = Omissions(str(log), "message")
        if log.session:
            entries = opencode_storage.entries_in(log.path, log.session, with_text=self._keeps_text)
        else:
            entries = opencode_storage.entries_under(log.path, with_text=self._keeps_text)
        for number, entry in enumerate(entries):
            if entry is None:
                self._omissions.add(number, "not a JSON object")
                continue
            if not reader.accounts_for(entry) and holds_usage(as_bytes(entry).decode()):
                self._omissions.add(number, UNKNOWN_USAGE)
            yield number, entry

    def _file_entries(self) -> Iterator[tuple[int, Any]]:
        with open_binary(self._log.path) as stream:
            unpacked = stream
            if self._log.path.suffix == ".zst":
                unpacked = cast(BinaryIO, zstd.ZstdFile(stream))
            text = text_stream(unpacked)
            lines = JsonLines(self._lines_of(text), self._decode)
            for number, (entry, is_hiding) in lines:
                if is_hiding:
                    self._omissions.add(number, UNKNOWN_USAGE)
                yield number, entry
        if lines.first_bad_line:
            self._omissions.add(lines.first_bad_line, "not valid JSON", lines.bad_lines)

    def _lines_of(self, text: TextIO) -> Iterator[str]:
        """Return a file's entries as JSON Lines, also where the file is one JSON document."""
        opening = [text.readline()]
        while opening[-1].isspace():
            opening.append(text.readline())
        if opening[-1].strip() == "{":
            documents = json_documents("".join(opening) + text.read(), str(self._log))
            entries = [entry for _, document in documents for entry in entries_in(document) or [document]]
        elif '"messages"' in opening[-1] and (found := entries_in(try_parse(opening[-1]))):
            entries = found
        else:
            return chain(opening, text)
        self._omissions = Omissions(str(self._log), "entry")
        return chain((as_bytes(entry).decode() + "\n" for entry in entries), text)

    def _decode(self, line: str) -> tuple[Any, bool]:
        """Return a line's entry, or the error if it has the wrong shape, and whether it hides token counts.

        The first telling entry chooses the reader.
        """
        try:
            if self._reader is None:
                self._reader = reader_for(decode_entry(_ANY_OBJECT, line), keeps_text=self._keeps_text)
            entry = self._reader and decode_entry(self._reader.decoder, line)
            return entry, hides_usage(self._reader, entry, line)
        except msgspec.ValidationError as error:
            return error, False
