"""Makes text from prompts, files and providers safe to print."""


def escape_control(text: str) -> str:
    """Escape line breaks and every character that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_control_lines(text: str) -> str:
    """Escape like `escape_control`, but keep line feeds and tabs."""
    return "\n".join("\t".join(map(escape_control, line.split("\t"))) for line in text.split("\n"))
