"""Numbers as text. The status line imports this, so it imports nothing slow."""

from datetime import datetime


def tokens(count: int | None) -> str:
    """Format a number of tokens, as in `12.5k`."""
    if count is None:
        return "?"
    if abs(count) < 1000:
        return str(count)
    if abs(count) < 999_950:
        return f"{count / 1e3:.1f}k"
    return f"{count / 1e6:.2f}M"


def dollars(amount: float | None) -> str:
    """Format an amount of money, with four decimals if it is under a dollar."""
    if amount is None:
        return "unknown"
    decimals = 2 if abs(amount) >= 1 else 4
    text = f"${abs(amount):,.{decimals}f}"
    if round(amount, decimals) < 0:
        return f"-{text}"
    return text


def percent(share: float | None) -> str:
    if share is None:
        return "unknown"
    return f"{share:z.0%}"


def size(count: int) -> str:
    """Format a number of bytes."""
    if count < 1000:
        return f"{count} bytes"
    if count < 999_500:
        return f"{count / 1e3:.0f} KB"
    return f"{count / 1e6:.1f} MB"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in `1 miss` and `2 misses`."""
    if count == 1:
        return f"1 {noun}"
    if noun.endswith("s"):
        return f"{count:,} {noun}es"
    return f"{count:,} {noun}s"


def moment(at: float) -> str:
    """Format a timestamp in local time."""
    return datetime.fromtimestamp(at).isoformat(" ", "seconds")


def duration(seconds: float) -> str:
    """Format a span of time in its two largest units, as in `4m 05s`."""
    minutes, whole = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    if minutes:
        return f"{minutes}m {whole:02}s"
    return f"{whole}s"
