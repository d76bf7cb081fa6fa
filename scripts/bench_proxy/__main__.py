"""Runs the chosen parts, and prints each figure beside its target."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import click

from tests.fakes.proxy import create_mitmproxy_ca

from . import parts, store
from .parts import Figure
from .rig import Bench, Invalid

_PARTS: dict[str, Callable[[Bench], AsyncIterator[Figure]]] = {
    "delay": parts.delay,
    "ready": parts.ready,
    "size": parts.size,
    "growth": parts.growth,
    "pdf": parts.pdf,
    "stream": parts.stream,
    "memory": parts.memory,
    "store": store.store,
}
_ROW = "{:<8}{:<30}{:>8} {:<7}{:>7}  {:<8}{}"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_PARTS)))
def main(names: Sequence[str]) -> None:
    """Measure pxcache against a bare mitmdump, and exit with 1 if it misses a target.

    Run it from the checkout, on an idle machine: .venv-test/bin/python -m scripts.bench_proxy
    """
    if sys.platform != "linux":
        raise click.ClickException("this needs Linux, since it reads memory and CPU time from /proc")
    with tempfile.TemporaryDirectory(prefix="pxcache-bench-") as folder:
        try:
            figures = asyncio.run(_measure(Bench(create_mitmproxy_ca(Path(folder))), names or list(_PARTS)))
        except Invalid as error:
            raise click.ClickException(str(error)) from None
    sys.exit(any(figure.missed for figure in figures))


async def _measure(bench: Bench, names: Sequence[str]) -> list[Figure]:
    figures = []
    _print("part", "figure", "value", "", "at most", "", "")
    for name in names:
        async for figure in _PARTS[name](bench):
            target, verdict = (f"{figure.most:g}", "MISSED" if figure.missed else "met") if figure.most else ("", "")
            _print(name, figure.name, f"{figure.value:.2f}", figure.unit, target, verdict, figure.basis)
            figures.append(figure)
    return figures


def _print(*cells: str) -> None:
    click.echo(_ROW.format(*cells).rstrip())


main()
