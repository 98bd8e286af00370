"""Python's values as the library's texts."""

from __future__ import annotations

import os
from collections.abc import Mapping


def c_text(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} holds a null character")
    return encoded


def option_text(text: str, keywords: Mapping[str, object]) -> bytes:
    """Appends keywords to options that are written as text. Each value is quoted, so it cannot add an option."""

    def quoted(value: object) -> str:
        if isinstance(value, (list, tuple)):
            value = "+".join(map(str, value))
        return '"{}"'.format(("default" if value is None else str(value)).replace('"', '""'))

    return c_text(",".join([text, *(f"{key}={quoted(value)}" for key, value in keywords.items())]))
