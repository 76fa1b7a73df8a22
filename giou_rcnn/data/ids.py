"""Find images and classes by id. Tools write 42 for "000042", and "42" for 42."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import Id


def as_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?\d{1,100}", value) else value


class IdIndex(dict[Any, int]):
    """Each id's position, also under other spellings of its number. An unknown or ambiguous id gives -1."""

    def __init__(self, positions: Iterable[tuple[Id, int]]) -> None:
        super().__init__(positions)
        self._by_number: dict[Any, int] = {}
        for value, position in self.items():
            number = as_number(value)
            self._by_number[number] = -1 if number in self._by_number else position

    @classmethod
    def of(cls, ids: Sequence[Id]) -> Self:
        return cls((value, position) for position, value in enumerate(ids))

    def __missing__(self, value: Any) -> int:
        return self.setdefault(value, self._by_number.get(as_number(value), -1))

    def positions(self, values: Sequence[Any]) -> NDArray[np.int64]:
        return np.fromiter(map(self.__getitem__, values), np.int64, len(values))


def id_order(value: Id) -> tuple[bool, Id]:
    number = as_number(value)
    return isinstance(number, str), number


def class_key(name: object) -> str:
    """Classes are matched by name, however its accents are encoded."""
    return unicodedata.normalize("NFC", str(name)).strip()
