"""Makes text from prompts, files and providers safe to print."""


def escape_control(text: str) -> str:
    """Escape line breaks and all that a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_control_lines(text: str) -> str:
    """Escape like `escape_control`, but keep line feeds and tabs."""
    return "\n".join("\t".join(map(escape_control, line.split("\t"))) for line in text.split("\n"))
