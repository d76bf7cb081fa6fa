"""Assignments to environment variables, as each shell spells them."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import NamedTuple


class Shell(NamedTuple):
    assignment: str  # a format for a name and a value
    reference: str  # a format for a name
    quote: Callable[[str], str]
    usage: str  # a format for a command, whose output the shell then runs

    def set(self, name: str, value: str) -> str:
        return self.assignment.format(name, self.quote(value))

    def copy(self, name: str, source: str) -> str:
        """Assign one variable from another, without showing the value."""
        return self.assignment.format(name, self.reference.format(source))


def _for_fish(value: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", value) + "'"


def _for_powershell(value: str) -> str:
    """Quote for PowerShell, which treats typographic quotes as quotes too."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value) + "'"


SHELLS = {
    "sh": Shell("export {}={}", '"${}"', shlex.quote, 'eval "$({})"'),
    "fish": Shell("set -gx {} {}", '"${}"', _for_fish, "{} | source"),
    "powershell": Shell("$env:{} = {}", "$env:{}", _for_powershell, "{} | Invoke-Expression"),
}


def usual_shell(environ: Mapping[str, str]) -> str:
    """Return the key in `SHELLS` of the user's shell."""
    name = PurePath(environ.get("SHELL", "")).stem
    if name == "fish":
        return "fish"
    if name == "pwsh" or (not name and os.name == "nt"):
        return "powershell"
    return "sh"
