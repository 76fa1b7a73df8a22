"""Weights that never change, so that the forms in which kernels read them are made only once."""

from collections.abc import Callable, Hashable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_forms = WeakIdKeyDictionary()


def declare_constant(weight: Tensor) -> None:
    _forms[weight] = {}


def is_constant(weight: Tensor) -> bool:
    return weight in _forms


def in_form(weight: Tensor, form: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """What `make` returned when this constant weight was first wanted in this form."""
    known = _forms[weight]
    if form not in known:
        known[form] = make()
    return known[form]
