"""Reads a log of any agent, passing over what is damaged."""

import json
from collections.abc import Iterator
from typing import Any, TypedDict

import msgspec

from pxcache_addon.files.reading import UnreadableFile, open_binary
from pxcache_addon.offline.fields import Malformed
from pxcache_addon.offline.logs import opencode
from pxcache_addon.offline.logs.claude_code import ClaudeCode
from pxcache_addon.offline.logs.codex import Codex
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.offline.logs.logged import Logged, Reader
from pxcache_addon.offline.logs.pi import Pi
from pxcache_addon.storage.zstd_binding import zstd
from pxcache_addon.workspace.files.text import as_utf8

AGENTS = "Claude Code, Codex, opencode or pi"

_PADDING = b"\0\xef\xbb\xbf \t\r\n"  # zeros after a power cut, a byte-order mark and white space


def _only(names: str, **nested: Any) -> Any:
    """Return a type with which msgspec decodes these members of an object, and skips the others."""
    return TypedDict("Members", dict.fromkeys(names.split(), Any) | nested, total=False)  # type: ignore[operator]


# All that the readers need of an entry, apart from its text. Skipping the rest takes a fraction of the time.
_WITHOUT_TEXT = msgspec.json.Decoder(
    _only(
        "type subtype id uuid parentId parentUuid leafUuid messageId sessionId agentId isSidechain isApiErrorMessage "
        "timestamp cwd version effort thinkingLevel credential requestRef shapeHash shape compactMetadata",
        message=_only("id role model provider usage timestamp stopReason"),
        payload=_only(
            "type id role cwd source model model_provider effort service_tier thread_settings info rate_limits "
            "response_id usage forked_from_id"
        ),
    )
)
_WHOLE = msgspec.json.Decoder()


def reader_for(entry: Any, *, keeps_text: bool) -> Reader | None:
    """Return a new reader for the agent that writes such an entry into its log, or None if none does."""
    for kind in (Codex, ClaudeCode, Pi) if is_entry(entry) else ():
        if kind.writes(entry):
            return kind(keeps_text=keeps_text)
    return None


def is_entry(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


class LogReading:
    """Gives the requests of one log. After that, `agent` says whose it is, and `problem` what could not be read."""

    def __init__(self, log: Log, *, keeps_text: bool) -> None:
        self._log, self._keeps_text = log, keeps_text
        self._is_opencodes = bool(log.session) or log.path.is_dir()
        self._reader: Reader | None = opencode.Opencode(keeps_text=keeps_text) if self._is_opencodes else None
        self._damaged, self._first_damage, self._failure, self._is_empty = 0, "", "", True

    def __iter__(self) -> Iterator[Logged]:
        try:
            for number, entry in self._messages() if self._is_opencodes else self._lines():
                self._is_empty = False
                self._reader = self._reader or reader_for(entry, keeps_text=self._keeps_text)
                try:
                    yield from self._reader.read(entry, number) if self._reader else ()
                except Malformed as error:
                    self._pass_over(number, str(error))
        except UnreadableFile as error:
            self._failure = str(error)
        except zstd.ZstdError as error:
            self._failure = f"{self._log}: the zstd data is damaged ({error})"
        yield from self._reader.close() if self._reader else ()

    @property
    def agent(self) -> str:
        return self._reader.agent if self._reader else ""

    @property
    def problem(self) -> str:
        if self._failure or (self._is_empty and not self._damaged):
            return self._failure
        if self._reader is None:
            return f"{self._log}: not a log of {AGENTS}"
        more = f" with {self._damaged - 1:,} more" if self._damaged > 1 else ""
        return self._first_damage and f"{self._log}, {self._first_damage}; it was passed over{more}, and the rest read"

    def _pass_over(self, number: int, cause: str) -> None:
        self._damaged += 1
        self._first_damage = self._first_damage or f"{'message' if self._is_opencodes else 'line'} {number}: {cause}"

    def _messages(self) -> Iterator[tuple[int, Any]]:
        path, session = self._log.path, self._log.session
        if session:
            messages = opencode.messages_in(path, session, with_parts=self._keeps_text)
        else:
            messages = opencode.messages_under(path, with_parts=self._keeps_text)
        for number, message in enumerate(messages, 1):
            if message is None:
                self._pass_over(number, "not a JSON object")
            else:
                yield number, message

    def _lines(self) -> Iterator[tuple[int, Any]]:
        decode, path, torn = (_WHOLE if self._keeps_text else _WITHOUT_TEXT).decode, self._log.path, 0
        with open_binary(path) as stream:
            lines = zstd.ZstdFile(stream) if path.suffix == ".zst" else as_utf8(stream, str(path))
            for number, line in enumerate(lines, 1):
                try:
                    entry = decode(line)
                except (ValueError, RecursionError):
                    if not line.strip(_PADDING):
                        continue
                    entry = _leniently(line.strip(_PADDING))
                if torn:
                    self._pass_over(torn, "not valid JSON")
                    torn = 0
                if is_entry(entry):
                    yield number, entry
                elif isinstance(entry, dict):
                    self._is_empty = False
                elif entry is None and _is_unfinished(line):
                    torn = number  # The agent may still be writing the last line, so that one is no fault.
                else:
                    self._pass_over(number, "not a JSON object")


def _is_unfinished(line: bytes) -> bool:
    """Return whether a line that is not JSON may be the start of an entry."""
    is_closed = line.endswith((b"\n", b"\r")) and line.rstrip(_PADDING + b",").endswith(b"}")
    return line.lstrip(_PADDING).startswith(b"{") and not is_closed


def _leniently(line: bytes) -> Any:
    """Return the value of a line with an unusual shape, half a character or bytes that are not text; else None."""
    try:
        return json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
