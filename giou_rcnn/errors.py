"""The errors that the command line prints as one message. Any other keeps its traceback."""

import traceback

OUR_FAULT = "This is a fault in giou-rcnn, which should either have worked or told you what to change."


class UserError(ValueError):
    """Input or settings that cannot be used. The message names the cause and, where known, the cure."""

    exit_status = 1


class Diverged(UserError):
    """Training ruined the weights. It has its own exit status, since running it again would not help."""

    exit_status = 3


def modules_behind(error: BaseException) -> list[str]:
    """The modules that the error passed through, starting with the one that raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame.f_globals.get("__name__", "") for frame in reversed(frames)]
