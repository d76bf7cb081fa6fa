"""Plain names for the causes that are stored under a technical one. The status line needs them without slow imports."""

PLAIN_CAUSES = {"no breakpoint": "no cache marker"}
