"""The error that the command line prints as one message, without a traceback."""


class UserError(ValueError):
    """Input or settings that cannot be used. The message names the cause and, where known, the cure."""

    exit_status = 1


class Diverged(UserError):
    """Training ruined the weights. It has its own exit status, since running it again would not help."""

    exit_status = 3
