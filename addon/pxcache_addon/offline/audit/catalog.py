"""The model and tool tables, in a form that can go to a worker process."""

from functools import cache
from typing import NamedTuple

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable

_models, _tools = cache(ModelTable), cache(ToolCatalog)


class Catalog(NamedTuple):
    """Holds the user's changes to the tables as text. Each process builds the tables once."""

    model_overrides: str = ""
    tool_overrides: str = ""

    @property
    def models(self) -> ModelTable:
        return _models(self.model_overrides)

    @property
    def tools(self) -> ToolCatalog:
        return _tools(self.tool_overrides)
