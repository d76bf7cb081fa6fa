"""The proxy's start-up settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pxcache_addon.launch.routing import Upstream, is_listened_on, status_at, upstream_of
from pxcache_addon.launch.trust import DEFAULT_CONFDIR, Trust
from pxcache_core.prompt.bad_input import BadInput


@dataclass(frozen=True)
class Plan:
    """Holds `--set` values: config.yaml overrides `defaults`, and `settings` override both."""

    port: int
    trust: Trust
    upstream: Upstream | None
    defaults: list[str]
    settings: list[str] = field(repr=False)  # may hold credentials

    @classmethod
    def of(cls, port: int, settings: Sequence[str], environ: Mapping[str, str]) -> "Plan":
        """Check the port and prepare the certificates. Raises BadInput or OSError."""
        if port and is_listened_on(port):
            holder = "another pxcache" if status_at(port) else "another program"
            raise BadInput(f"port {port} is taken by {holder}; choose a different one with --port")
        chosen = dict(setting.partition("=")[::2] for setting in settings)
        upstream = None if "mode" in chosen else upstream_of(environ, port)
        confdir = Path(chosen.get("confdir") or DEFAULT_CONFDIR).expanduser().absolute()
        trust = Trust.prepare(confdir, environ)
        defaults = [f"confdir={confdir}", f"ssl_verify_upstream_trusted_ca={trust.all_roots}"]
        if folder := environ.get("SSL_CERT_DIR"):
            defaults.append(f"ssl_verify_upstream_trusted_confdir={folder}")
        chaining = upstream.settings if upstream else []
        return cls(
            port, trust, upstream, defaults, [*(s for s in chaining if s.split("=")[0] not in chosen), *settings]
        )
