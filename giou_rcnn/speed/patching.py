"""Recognise stock behaviour in an object, and replace a method on that one object."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

KNOWN_PACKAGES: tuple[str, ...] = ("torch", "detectron2", "giou_rcnn")


def is_known_code(model: nn.Module) -> bool:
    """Other code may read a norm, a weight or a proposal's mask where a rewrite expects no one to."""
    packages = {type(module).__module__.replace("detectron2.projects.", "") for module in model.modules()}
    return all(package.partition(".")[0] in KNOWN_PACKAGES for package in packages)


def behaves_as(instance: object, stock: type, *methods: str) -> bool:
    """Whether `instance` is a `stock` whose class overrides none of `methods`."""
    return isinstance(instance, stock) and all(
        getattr(type(instance), method) is getattr(stock, method) for method in methods
    )


def override(instance: object, method: str, function: Callable[..., Any]) -> None:
    # Unlike a closure or a bound method, a partial follows its instance through deepcopy and pickle.
    vars(instance).setdefault(method, partial(function, instance))
