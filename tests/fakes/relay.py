"""A loopback relay in front of a database, which counts round trips and can be slow or silent."""

import re
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress

_PREPARING = re.compile(rb"P.{4}_pg3_", re.DOTALL)  # a Parse message with the name that psycopg gives


class Relay(socketserver.ThreadingTCPServer):
    """`round_trips` grows each time that a client speaks after the server has. `delay` holds up each of those.

    The trip that prepares a statement is not counted, since a connection makes it only once.
    """

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.round_trips, self.delay = port, 0, 0
        self.passing = threading.Event()  # clear it, and nothing gets through until it is set again
        self.passing.set()
        self.loses_next_answer = False  # and breaks that connection

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.passing.set()
        self.shutdown()
        self.server_close()

    def before(self, url):
        """That URL, by way of the relay."""
        return url.replace(f":{self.target}/", f":{self.server_address[1]}/")


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target)) as server:
            peers, last = {client: server, server: client}, server
            for end in peers:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 20):
                if source is client and last is server:
                    relay.round_trips += not _PREPARING.match(data)
                    time.sleep(relay.delay)
                elif source is server and relay.loses_next_answer:
                    relay.loses_next_answer = False
                    return
                relay.passing.wait()
                peers[last := source].sendall(data)
