"""The limits that `pxcache run` holds a command's requests to, and the settings of the proxy that checks them."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from tempfile import TemporaryDirectory

from pxcache_addon.launch.plan import Plan
from pxcache_addon.storage.folder import state_folder

OPTION = "run_limits"  # of the proxy, which gets them as JSON

_THIS_MACHINE = "localhost,127.0.0.1,[::1]"


@dataclass(frozen=True)
class Limits:
    least_hit_rate: float | None = None
    forbidden_causes: Sequence[str] = ()
    hits: str = "auto"  # predicted, reported, or auto for predicted except on a provider's own host
    show_text: bool = False


def parse_rate(text: str) -> float:
    """Return the share that `0.8` or `80%` stands for. Raises ValueError."""
    try:
        rate = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        rate = -1
    if not 0 <= rate <= 1:
        raise ValueError(f"give a share from 0 to 1, as in 0.8 or 80%, not {text!r}")
    return rate


def parse_causes(text: str) -> list[str]:
    """Return the causes in a list of short names, or the one that a report words so. Raises ValueError."""
    from pxcache_core.diagnostics.causes import Cause  # slow, and a run without limits has no need of it

    names = {cause.name.lower().replace("_", "-"): [cause] for cause in Cause}
    for family in ("tools", "history", "shared"):
        names[family] = [cause for cause in Cause if cause.startswith(f"{family} ")]
    blameless = Cause.TOO_SHORT, Cause.EPOCH, Cause.OWN_FAULT, Cause.UNEXPLAINED
    names["any"] = [cause for cause in Cause if cause not in blameless]
    known, text = names | {cause.value: [cause] for cause in Cause}, text.strip().lower()
    try:
        return [cause for name in ([text] if text in known else text.split(",")) for cause in known[name.strip()]]
    except KeyError as unknown:
        raise ValueError(f"{unknown} is not one of {', '.join(names)}") from None


@contextmanager
def with_limits(plan: Plan, limits: Limits) -> Iterator[Plan]:
    """Yield the plan of a proxy that checks limits.

    Unless the user chose otherwise, it changes no request, which would hide the application's faults. And it has a
    temporary state, so that no earlier run sways the verdict and no mock's traffic gets into the user's history.
    """
    chosen = {setting.partition("=")[0].removeprefix("pxcache_") for setting in plan.settings}
    with TemporaryDirectory(prefix="pxcache-") as folder:
        for table in state_folder().glob("*.toml"):
            shutil.copy(table, folder)
        usual = {"profile": "observe", "dir": folder, "store": ""}
        settings = [f"pxcache_{name}={value}" for name, value in usual.items() if name not in chosen]
        if plan.upstream is None:  # another proxy could not reach this machine's servers
            settings.append(f"pxcache_hosts={_THIS_MACHINE}")
        defaults = [*plan.defaults, f"{OPTION}={json.dumps(asdict(limits))}"]
        yield replace(plan, defaults=defaults, settings=[*plan.settings, *settings])
