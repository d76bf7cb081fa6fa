"""Reads `--set NAME=VALUE` exactly as the proxy does, for the commands that run no proxy."""

from collections.abc import Sequence

from mitmproxy.optmanager import OptManager

from pxcache_addon.offline.runner import Profile
from pxcache_addon.proxy.config import Config
from pxcache_addon.proxy.options import PREFIX, adopt_deferred, declarations, read
from pxcache_core.prompt.bad_input import BadInput
from pxcache_core.steps.settings import Settings


def settings_of(profile: str, assignments: Sequence[str]) -> Settings:
    """Return the steps' settings under a profile and `--set` values. Raises BadInput."""
    return _config_of(profile, assignments).settings


def profile_of(profile: str, assignments: Sequence[str]) -> Profile:
    """Return the settings together with the limit on renewals, as a replay needs them. Raises BadInput."""
    config = _config_of(profile, assignments)
    return Profile(config.settings, config.renewal_limit)


def _config_of(profile: str, assignments: Sequence[str]) -> Config:
    """Return the profile with `--set` values applied; `pxcache_` is optional. Raises BadInput."""
    specs = [PREFIX + assignment.removeprefix(PREFIX) for assignment in assignments]
    for name in ("profile", "dir"):
        if any(spec.partition("=")[0] == PREFIX + name for spec in specs):
            raise BadInput(f"--set does not take {PREFIX}{name} here; see --help")
    options = OptManager()
    options.set(f"{PREFIX}profile={profile}", *specs, defer=True)
    for declaration in declarations():
        options.add_option(*declaration)
    adopt_deferred(options)
    return read(options)
