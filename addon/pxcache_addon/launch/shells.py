"""Assignments to environment variables, as each shell spells them."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import NamedTuple


class Shell(NamedTuple):
    assignment: str
    reference: str
    quote: Callable[[str], str]
    usage: str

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
    name = PurePath(environ.get("SHELL", "")).stem
    return "fish" if name == "fish" else "powershell" if name == "pwsh" or (not name and os.name == "nt") else "sh"
