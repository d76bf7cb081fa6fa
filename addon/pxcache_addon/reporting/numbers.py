"""Numbers as text. The status line imports this, so it imports nothing slow."""


def tokens(count: int | None) -> str:
    if count is None:
        return "?"
    magnitude = abs(count)
    return str(count) if magnitude < 1000 else f"{count / 1e3:.1f}k" if magnitude < 999_950 else f"{count / 1e6:.2f}M"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    digits = f"{abs(amount):,.{2 if abs(amount) >= 1 else 4}f}"
    return f"{'-' if amount < 0 and digits.strip('0.') else ''}${digits}"


def percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:z.0%}"


def duration(seconds: float) -> str:
    """Format a span of time in its two largest units, as in `4m 05s`."""
    minutes, whole = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d {hours}h" if days else f"{hours}h {minutes:02}m"
    return f"{minutes}m {whole:02}s" if minutes else f"{whole}s"
