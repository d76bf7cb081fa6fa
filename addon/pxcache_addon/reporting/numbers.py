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
    """Format an amount of money to the cent. Less than a cent is said in words, and a loss stays a loss."""
    if amount is None:
        return "unknown"
    amount = round(amount, 9)  # what remains beyond that is an error of adding floats
    if 0 < amount < 0.01:
        return "under $0.01"
    if -0.01 < amount < 0:
        return "a loss under $0.01"
    if amount < 0:
        return f"-${-amount:,.2f}"
    return f"${abs(amount):,.2f}"


def roughly(figure: str) -> str:
    """Mark a formatted figure as an estimate, unless it is in words such as `under $0.01`."""
    if figure[0].isalpha():
        return figure
    return f"~{figure}"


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
