"""The keys and values on the comment line of an extended XYZ frame.

ASE's parser lets an empty value or a lone apostrophe swallow the keys after it, knows no nested
arrays, and forgets that `007` was not written as `7`.
"""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from trainkeel.base.numerals import plain_exponents

_QUOTED = r'"(?:\\.|[^"\\])*+"'
# An enclosed value has to end its word, and only double quotes may enclose the start of another.
_ENCLOSED = "|".join(
    [
        _QUOTED,
        r"""'(?:(?!=")[^'])*+'""",
        r"""\{(?:(?!=")[^{}])*+\}""",
        r"\[(?:[^][=]|\[[^][=]*+\])*+\]",
    ]
)
_KEY = rf"{_QUOTED}|[^\s=]++"
_VALUE = rf"(?:{_ENCLOSED})(?=[,;]?(?!\S))|\S*+"
# In `a= b=1`, the value of `a` is empty.
_PAIR = re.compile(rf"({_KEY})(?:\s*+(=)(?:\s++(?!(?:{_KEY})\s*+=))?+({_VALUE}))?")
_IS_ENCLOSED = re.compile(_ENCLOSED).fullmatch
_WORDS = re.compile(r"[^\s,\[\]]++").findall
_NUMERIC = re.compile(r"[^_]*+").fullmatch  # Python takes 1_000 for a number
_FLAGS = dict.fromkeys(("T", "True", "true", "TRUE"), True)
_FLAGS |= dict.fromkeys(("F", "False", "false", "FALSE"), False)
_JSON = "_JSON "


def split_comment(comment: str) -> dict[str, str]:
    """Give the text of each key's value, without its quotes. A key with no value is a flag.

    A line with no `=` is a title, which is given under `comment`.

    Example:
        >>> split_comment('id=007 note= pbc="T T F" relaxed')
        {'id': '007', 'note': '', 'pbc': 'T T F', 'relaxed': 'T'}
    """
    if "=" not in comment:
        return {"comment": comment} if comment else {}
    texts: dict[str, str] = {}
    for key, equals, value in _PAIR.findall(comment):
        key, text = _unquoted(key), _unquoted(value) if equals else "T"
        if not equals:
            texts.setdefault(key, text)
        elif texts.setdefault(key, text) != text:
            raise ValueError(f"{key:.30} is given as '{texts[key]:.20}' and as '{text:.20}'")
    return texts


def parse_value(text: str) -> Any:
    """Convert a value's text to a number, a flag or an array of either, or else keep it.

    Nested arrays are flattened row by row.
    """
    if text.startswith(_JSON):
        value = json.loads(text.removeprefix(_JSON))
        with suppress(ValueError):  # ragged
            if (array := np.array(value)).dtype.kind in "ifb":
                return array
        return value
    if not (words := _WORDS(plain_exponents(text))):
        return text
    if _NUMERIC(text):
        for kind in (int, float):
            with suppress(ValueError, OverflowError):
                numbers = np.array(words, dtype=kind)
                return numbers[0] if len(numbers) == 1 else numbers
    if all(word in _FLAGS for word in words):
        return _FLAGS[words[0]] if len(words) == 1 else [_FLAGS[word] for word in words]
    return text


def for_ase_writer(text: str) -> str:
    """Escape what ASE's writer leaves for its reader to misread: backslashes, and a final `=`."""
    text = re.sub(r"[^\S ]", " ", text)  # a line break would end the comment
    return re.sub(r"\\|=$", r"\\\g<0>", text)


def _unquoted(text: str) -> str:
    if not text.startswith("[") and _IS_ENCLOSED(text):
        text = text[1:-1]
    return re.sub(r'\\(["\\]|=$)', r"\1", text) if "\\" in text else text
