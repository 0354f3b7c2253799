"""The error that users can act on."""


class MvdetError(Exception):
    """A fault in the input or the set-up. The message is one line that names the cause and the remedy."""
