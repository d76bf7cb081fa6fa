"""The error for what a user can put right."""


class BadInput(ValueError):
    """An argument, an option or a file's content is wrong, and the message says how.

    Python and its libraries raise a plain ValueError for bugs too, so only this kind is reported as the user's mistake.
    """
