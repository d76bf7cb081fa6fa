"""Makes text from prompts, files and providers safe to print."""


def inert(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def inert_lines(text: str) -> str:
    """The same, but with line feeds and tabs kept."""
    return "\n".join("\t".join(map(inert, line.split("\t"))) for line in text.split("\n"))
