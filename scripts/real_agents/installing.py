"""Installs the agents. None of their code runs here, since here there is a network."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import click

from pxcache_addon.cli.output import note

from .agents import Client


def program_of(client: Client, scratch: Path) -> Path:
    """Return the installed client's executable."""
    return _folder(client, scratch) / client.program


def install(client: Client, scratch: Path) -> str:
    """Install a client unless it is there, and return its version."""
    folder = _folder(client, scratch)
    if not program_of(client, scratch).exists():
        note(f"Installing {client.package}")
        for command in _pip_commands(client, folder) if client.python else _npm_commands(client, folder):
            if subprocess.run(command, stdout=sys.stderr).returncode:
                raise click.ClickException(f"could not install {client.package}")
    if client.python:
        return next(
            iter(distributions(name=client.package, path=[*map(str, folder.glob("lib/*/site-packages"))]))
        ).version
    return str(json.loads((folder / client.package / "package.json").read_text())["version"])


def _folder(client: Client, scratch: Path) -> Path:
    return scratch / client.package if client.python else scratch / "npm" / "node_modules"


def _npm_commands(client: Client, modules: Path) -> list[list[str | Path]]:
    flags = ("--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error")
    return [["npm", "install", "--prefix", modules.parent, *flags, client.package + client.release]]


def _pip_commands(client: Client, environment: Path) -> list[list[str | Path]]:
    if (python := next(filter(_runs, client.python), None)) is None:
        raise click.ClickException(f"{client.package} needs one of these on PATH: {', '.join(client.python)}")
    pip = environment / "bin" / "pip"
    return [[python, "-m", "venv", environment], [pip, "install", "--quiet", "--only-binary=:all:", client.package]]


def _runs(python: str) -> bool:
    """Return whether an interpreter starts. Its name on PATH may be only a pyenv shim."""
    return bool(shutil.which(python)) and not subprocess.run([python, "-c", ""], capture_output=True).returncode
