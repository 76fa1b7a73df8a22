"""Sections of a training step whose shapes depend on no value, so that they can be replayed or compiled."""

from collections.abc import Callable
from typing import Any

from torch import nn

RUNNER = "section_runner"


def run_section(function: Callable[..., Any], owner: nn.Module, *arguments: Any) -> Any:
    """`function(owner, *arguments)`, through the runner that `owner` has for this step, if any.

    The arguments and results are tensors, or lists and dicts of them. The function reads nothing back from
    the device, draws no random numbers, and trains only `owner`'s parameters.
    """
    runner = vars(owner).get(RUNNER)
    return function(owner, *arguments) if runner is None else runner(function, owner, *arguments)
