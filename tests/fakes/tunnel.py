"""A company's proxy: it answers CONNECT, and only to the loopback ports that it is given for each host."""

import base64
import select
import socket
from contextlib import suppress

from pxcache_addon.demo.server import Handler, LoopbackServer


class Tunnel(LoopbackServer):
    """With `credentials` ("user:password") it asks for them. `hosts` lists those that it has connected to."""

    def __init__(self, ports, credentials=None):
        super().__init__(_Handler)
        self.ports, self.hosts = ports, []
        self.authorization = credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(Handler):
    def do_CONNECT(self):
        self.close_connection = True
        host = self.path.rpartition(":")[0]
        if self.headers.get("proxy-authorization") != self.server.authorization:
            self.send_whole(407, {}, b"")
        elif host not in self.server.ports:
            self.send_whole(403, {}, b"")
        else:
            self.server.hosts.append(host)
            with socket.create_connection(("127.0.0.1", self.server.ports[host])) as far, suppress(OSError):
                self.send_head(200, {})
                _relay({self.connection: far, far: self.connection})


def _relay(peers):
    while True:
        for source in select.select(peers, [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            peers[source].sendall(data)
