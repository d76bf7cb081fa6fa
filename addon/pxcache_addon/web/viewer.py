"""Where the page is, who is looking at it, and what they may see."""

from dataclasses import dataclass

ROOT = "/pxcache"


@dataclass(frozen=True)
class Viewer:
    """A signed-in tenant, or by default the user of the proxy's own machine, who may see and do everything."""

    tenant: str | None = None
    is_administrator: bool = False  # sees everybody's figures, but the text of their own requests only

    @property
    def is_local(self) -> bool:
        return self.tenant is None

    @property
    def sees_everybody(self) -> bool:
        """Return whether they may see every tenant's figures, and the proxy's status."""
        return self.is_local or self.is_administrator

    def may_read(self, tenant: str) -> bool:
        """Return whether they may see the text and the page images of a tenant's prompts."""
        return self.is_local or self.tenant == tenant


LOCAL_USER = Viewer()
