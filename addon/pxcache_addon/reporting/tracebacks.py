"""Tracebacks that are safe to show: they have no messages and no variables, which may hold prompt text."""

import traceback


def frames_of(error: BaseException | None) -> list[str]:
    """Return a line for each frame and for the type of an error, after those of the errors that led to it."""
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    lines = []
    for link in reversed(chain):
        for frame in traceback.extract_tb(link.__traceback__):
            lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines.append(type(link).__name__)
    return lines
