"""A font that has a text's letters. Pillow's own has little more than ASCII."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from PIL import ImageFont


def font_for(text: str, size: int) -> tuple[Any, Callable[[str], str]]:
    """The font, and a function that spells out the letters that even it lacks, which would all look alike."""
    if text.isascii():
        return ImageFont.load_default(size), str
    path, letters = _best_font(frozenset(letter for letter in text if not letter.isascii()))

    def legible(label: str) -> str:
        return "".join(letter if ord(letter) in letters else f"U+{ord(letter):04X} " for letter in label)

    return ImageFont.truetype(path, size), legible


@functools.lru_cache(64)
def _best_font(wanted: frozenset[str]) -> tuple[str, frozenset[int]]:
    return max(_fonts(), key=lambda font: sum(ord(letter) in font[1] for letter in wanted))


@functools.cache
def _fonts() -> list[tuple[str, frozenset[int]]]:
    """matplotlib's own, which covers most alphabets, and then the system's."""
    from matplotlib import font_manager, ft2font

    fonts = []
    for path in [str(font_manager.findfont("DejaVu Sans")), *sorted(font_manager.findSystemFonts())]:
        with suppress(RuntimeError, OSError):
            ImageFont.truetype(path, 10)  # some come in fixed sizes only
            if ord("a") in (letters := ft2font.FT2Font(path).get_charmap()):
                fonts.append((path, frozenset(letters)))
    return fonts
