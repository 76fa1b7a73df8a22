"""Attributes that a module has for a while, such as a folded weight in place of its parameter."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Attributes = dict[str, Any]
TemporaryAttributes = Mapping[nn.Module, Attributes]


def merged(*groups: TemporaryAttributes) -> TemporaryAttributes:
    """Where two name the same attribute of a layer, the later one wins."""
    result: dict[nn.Module, Attributes] = {}
    for group in groups:
        for layer, attributes in group.items():
            result.setdefault(layer, {}).update(attributes)
    return result


@contextmanager
def with_attributes(temporary: TemporaryAttributes) -> Iterator[None]:
    # A layer finds an instance attribute before its parameter, but `state_dict` does not.
    for layer, attributes in temporary.items():
        vars(layer).update(attributes)
    try:
        yield
    finally:
        for layer, attributes in temporary.items():
            for name in attributes:
                del vars(layer)[name]
