"""Measures work by counting Python calls, which unlike time is the same on every run."""

import sys


def calls_made(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def lines_run(work):
    """Count the lines too, since a loop over a whole conversation may call nothing."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note

    sys.settrace(note)
    try:
        work()
    finally:
        sys.settrace(None)
    return count
