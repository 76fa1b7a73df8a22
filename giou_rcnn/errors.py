"""The error that the command line prints as one message, without a traceback."""


class UserError(ValueError):
    """Input or settings that cannot be used. The message names the cause and, where known, the cure."""
