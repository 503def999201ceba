"""Rendering label text in any script, with no system fonts."""

import threading
import unicodedata
from functools import cache, lru_cache
from importlib.resources import files

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from model.types import ImageArray

Color = tuple[int, int, int]

_FONT_LOCK = threading.Lock()  # a FontFace stores the size of its last call


def render_label(text: str, size: int, color: Color) -> ImageArray:
    """Return black `text`, `size` pixels high, on `color`, as RGB pixels (height, width, 3).

    Latin, Greek, Cyrillic, Arabic, Hebrew, Chinese, Japanese and Korean have glyphs. A character
    with none is drawn as its hexadecimal code point, such as [0E41].
    """
    if text.isascii() and text.isprintable():  # avoids loading the 16 MB font
        return _render_ascii(text, size, color)
    characters = unicodedata.normalize("NFC", text)
    return _render_unicode("".join(map(_replace_missing_glyph, characters)), size, color)


def _render_ascii(text: str, size: int, color: Color) -> ImageArray:
    font, margin = ImageFont.load_default(size), size // 4
    image = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, size + 2 * margin), color)
    ImageDraw.Draw(image).text((margin, image.height / 2), text, "black", font, anchor="lm")
    return np.asarray(image)


def _render_unicode(text: str, size: int, color: Color) -> ImageArray:
    margin, flags = size // 4, cv2.PUT_TEXT_ALIGN_LEFT
    with _FONT_LOCK:
        font = _load_font()
        width = cv2.getTextSize((0, 0), text, (0, 0), font, size, 0, flags)[2]
        label = np.full((size + 2 * margin, width + 2 * margin, 3), color, np.uint8)
        cv2.putText(label, text, (margin, margin + size * 7 // 8), (0, 0, 0), font, size, 0, flags)
    return label


@cache
def _load_font() -> "cv2.FontFace":
    """Load Noto Sans CJK. OpenCV takes the glyphs that it lacks from its built-in font."""
    return cv2.FontFace(str(files("noto_cjk_sans_jp_regular") / "NotoSansCJKjp-Regular.otf"))


@lru_cache(maxsize=4096)
def _replace_missing_glyph(char: str) -> str:
    """Return `char`, its letter and combining marks, or its code point: the first with glyphs."""
    for text in (char, unicodedata.normalize("NFD", char)):
        if all(map(_has_glyph, text)):
            return text
    return f"[{ord(char):04X}]"


def _has_glyph(char: str) -> bool:
    """Return whether `char` is drawn differently from a code point that no font has."""
    if char.isascii() or not char.isprintable():
        return char.isprintable()
    white = 255, 255, 255
    return not np.array_equal(
        _render_unicode(char, 16, white), _render_unicode("\u0378", 16, white)
    )
