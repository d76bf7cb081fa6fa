"""Follows the htpasswd file that `proxyauth` names, which mitmproxy itself reads only at its start.

mitmproxy also checks a login only when a tunnel or a WebSocket opens, so the connections of a user whose line has gone
or changed are closed here.
"""

import asyncio
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from mitmproxy import connection, ctx, http

from pxcache_addon.files.reading import UnreadableFile, decode_text, open_binary
from pxcache_addon.proxy import compat, faults
from pxcache_addon.proxy.access import hang_up
from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.flows import tenant_of
from pxcache_addon.reporting.numbers import counted

READ_EVERY_S = 0.5
_READS_WHILE_MISSING = 6  # a program that replaces the file may delete it first
# Some releases of mitmproxy would take the start of a hash, or nothing at all, for a password in plain text.
_CUT_OFF = re.compile(r"(?:[${].{0,18})?")
_COMMENT = re.compile(rb"^#.*", re.MULTILINE)


class HtpasswdUsers(NamedTuple):
    """The usable lines of an htpasswd file by user, and the numbers of the other lines."""

    lines: dict[str, str]
    unusable: list[int]

    def accepts(self, user: str, password: str) -> bool:
        return user in self.lines and bool(compat.parse_htpasswd(self.lines[user]).check_password(user, password))


def read_without_comments(path: Path) -> str:
    """Return the file's text, so that a comment in another encoding locks nobody out. Raises UnreadableFile."""
    with open_binary(path) as stream:
        return decode_text(_COMMENT.sub(b"", stream.read()), str(path))


def users_in(text: str) -> HtpasswdUsers:
    """Read each line on its own, so that a mistake in one keeps neither a removed user in nor the others out."""
    users = HtpasswdUsers({}, [])
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        user, _, hashed = line.partition(":")
        if user and not _CUT_OFF.fullmatch(hashed) and _is_understood(line):
            users.lines[user] = line
        else:
            users.unusable.append(number)
    return users


def _is_understood(line: str) -> bool:
    try:
        compat.parse_htpasswd(line)
    except ValueError:
        return False
    return True


class Htpasswd:
    """Gives `proxyauth` the users that its file has at present."""

    name = "pxcache-htpasswd"

    def __init__(self, console: Console, end_renewals: Callable[[Callable[[str], bool]], None]) -> None:
        self._console = console
        self._end_renewals = end_renewals
        self._users = HtpasswdUsers({}, [])
        self._upgraded: WeakKeyDictionary[connection.Client, str] = WeakKeyDictionary()
        self._task: asyncio.Task[None] | None = None

    def configure(self, updated: Collection[str]) -> None:
        if "proxyauth" not in updated:
            return
        self.done()
        option = ctx.options.proxyauth or ""
        if not option.startswith("@"):
            return
        path = Path(option[1:]).expanduser().absolute()
        if path.is_file():  # a pipe can be read only once
            text = read_without_comments(path)
            self._apply(path, text)
            self._task = asyncio.create_task(self._follow(path, text))

    def done(self) -> None:
        if self._task:
            self._task.cancel()

    def response(self, flow: http.HTTPFlow) -> None:
        if flow.response and flow.response.status_code == 101:
            self._upgraded[flow.client_conn] = tenant_of(flow)

    async def _follow(self, path: Path, applied: str) -> None:
        """Apply the file's text once two reads in a row agree on it, since one may meet it half written."""
        previous = applied
        failed_reads = 0
        while True:
            await asyncio.sleep(READ_EVERY_S)
            try:
                text = await asyncio.to_thread(read_without_comments, path)
                failed_reads = 0
            except UnreadableFile as error:
                failed_reads += 1
                if failed_reads < _READS_WHILE_MISSING:
                    continue
                if failed_reads == _READS_WHILE_MISSING:
                    self._console.warn(f"{error}; nobody can sign in until it can be read")
                text = ""
            if text == previous and text != applied:
                with faults.swallowed(Exception):  # the next read tries again
                    self._apply(path, text)
                    self._console.say(f"now lets in {counted(len(self._users.lines), 'user')} from {path}")
                    applied = text
            previous = text

    def _apply(self, path: Path, text: str) -> None:
        earlier = self._users.lines
        self._users = users_in(text)
        proxyauth = ctx.master.addons.get("proxyauth")
        proxyauth.validator = self._users.accepts
        if self._users.unusable:
            numbers = ", ".join(map(str, self._users.unusable))
            self._console.warn(f"{path}, line {numbers}: not a user and a hash that mitmproxy knows; use `htpasswd -B`")

        changed = {user for user, line in earlier.items() if self._users.lines.get(user) != line}
        tunnels = [(client, user) for client, (user, _) in proxyauth.authenticated.items()]
        for client, user in [*tunnels, *self._upgraded.items()]:
            if user in changed:
                hang_up(client, "its login has ended")
        self._end_renewals(lambda tenant: tenant in changed and tenant not in self._users.lines)
