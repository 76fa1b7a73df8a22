"""Compilation of the loops that NumPy cannot express."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:
        # Neither the install nor the home folder can be written to, so each process compiles for itself.
        return numba.njit(function, **options)
