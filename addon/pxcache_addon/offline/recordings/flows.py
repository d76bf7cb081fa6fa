"""Requests from a file that `mitmdump -w` or mitmweb saved."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from mitmproxy.exceptions import FlowReadException
from mitmproxy.http import HTTPFlow
from mitmproxy.io import FlowReader

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.offline.passed_over import Omissions
from pxcache_addon.offline.recordings.recorded import (
    DAMAGED_BODY,
    Recorded,
    is_billed_post,
    is_damaged_post,
    is_request_frame,
    sent_to,
)


def read_flows(stream: BinaryIO, name: str, omissions: Omissions) -> Iterator[Recorded]:
    """Yield the LLM requests in a flow file. A last flow that is cut short is left out."""
    count = 0
    start = 0  # of the next flow
    try:
        for flow in FlowReader(stream).stream():
            count += 1
            start = stream.tell()
            if isinstance(flow, HTTPFlow):
                yield from _requests(flow, name, count, omissions)
    except (FlowReadException, KeyError, AssertionError, AttributeError, RecursionError) as error:
        if not (count and _is_torn(stream, start)):
            cause = f"cut off, damaged, or saved by a newer mitmproxy ({error})"
            raise UnreadableFile(name, cause, f"flow {count + 1}") from error


def _is_torn(stream: BinaryIO, start: int) -> bool:
    """Return whether the flow at `start` is cut short, as by a running or killed proxy."""
    end = stream.seek(0, os.SEEK_END)
    stream.seek(start)
    length = stream.read(16).partition(b":")[0]
    return length.isdigit() and start + len(length) + int(length) + len(b":}") > end


def _requests(flow: HTTPFlow, name: str, place: int, omissions: Omissions) -> Iterator[Recorded]:
    source = f"{name}:flow {place}"
    frames = flow.websocket.messages if flow.websocket else []
    status = None
    answer = b""
    if flow.response:
        status = flow.response.status_code
        # The reply to a request that an addon changed says nothing of the client's.
        if not flow.modified():  # type: ignore[no-untyped-call, unused-ignore]
            answer = flow.response.get_content(strict=False) or b""
    # The client's own request is wanted, not what an addon made of it.
    flow.revert()  # type: ignore[no-untyped-call, unused-ignore]
    request = flow.request
    body = request.get_content(strict=False) or b""
    if is_billed_post(request.method, status, body):
        yield sent_to(request.pretty_url, body, request.timestamp_start, source, answer)
    elif is_damaged_post(request.method, status, request.pretty_url, body):
        omissions.add(place, DAMAGED_BODY)
    for number, frame in enumerate(frames, 1):
        if frame.from_client and not frame.dropped and is_request_frame(frame.content):
            yield sent_to(request.pretty_url, frame.content, frame.timestamp, f"{source}:frame {number}")
