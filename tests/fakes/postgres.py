"""A real PostgreSQL of the test's own: a new cluster in a temporary folder, on a free loopback port."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psycopg

from tests.fakes.script import PATIENCE

PASSWORD = "hunter2/@:secret"
ACCOUNT = "postgres" if os.getuid() == 0 else None  # the server refuses to run as root


def find_programs():
    """The folder of initdb and postgres, or None. Debian keeps them off the PATH."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = shutil.which("initdb") or (installed and installed[-1])
    return Path(initdb).resolve().parent if initdb else None


class Postgres:
    """Runs for the length of a `with` block. Keywords are server settings. Its databases belong to a plain user."""

    def __init__(self, **settings):
        self._programs, self._settings = find_programs(), {"fsync": "off"} | settings
        self._numbers = itertools.count()
        self.process = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="pxcache-postgres-"))
        if ACCOUNT:
            shutil.chown(self.folder, ACCOUNT)
        initdb = [self._programs / "initdb", "--no-sync", "--auth=trust", "-U", "admin", "-E", "UTF8", "--locale=C"]
        subprocess.run([*initdb, "data"], cwd=self.folder, user=ACCOUNT, check=True, stdout=subprocess.DEVNULL)
        rules = "host all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        (self.folder / "data" / "pg_hba.conf").write_text(rules)
        self.start()
        self.run(f"CREATE USER team PASSWORD '{PASSWORD}'")
        return self

    def __exit__(self, *exception):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def new_database(self):
        """The URL of a new, empty database, with PASSWORD in it."""
        name = f"store{next(self._numbers)}"
        self.run(f"CREATE DATABASE {name} OWNER team")
        return f"postgresql://team:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{name}"

    def drop_database(self, url):
        self.run(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def connect(self, url="/postgres"):
        """An administrator's connection to the database of that URL, with pxcache's tables in reach."""
        address = {"host": "127.0.0.1", "port": self.port, "user": "admin", "dbname": url.rpartition("/")[2]}
        return psycopg.connect(**address, autocommit=True, options="-c search_path=pxcache")

    def run(self, statement, url="/postgres"):
        """The rows of one statement."""
        with self.connect(url) as db:
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""} | self._settings
        command = [self._programs / "postgres", "-D", "data", *(f"--{name}={to}" for name, to in settings.items())]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, user=ACCOUNT, stdout=log, stderr=log)
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError), self.connect():
                return
            time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start:\n{(self.folder / 'log').read_text()}")

    def stop(self, mode="fast"):
        """As `pg_ctl stop -m`: "immediate" is a crash."""
        self.process.send_signal({"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
        self.process.wait(PATIENCE)

    @contextmanager
    def stopped(self, mode="fast"):
        self.stop(mode)
        try:
            yield
        finally:
            self.start()
