"""Class name files, in the format of Darknet and of labeling tools, and matching of names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from model.errors import add_path_to_errors


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read one class name per line of `path`. The line's index is the class id.

    Raises:
        YolodError: The file is unreadable, has no names, or has a duplicate or a blank line
            before its last name.
    """
    with add_path_to_errors(path):
        return validate_unique_class_names(path.read_text("utf-8-sig").rstrip().splitlines())


def validate_unique_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Like `validate_class_names`, but also raise ValueError for a duplicate in `names`."""
    names = validate_class_names(names)
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"class names must be unique, got {name!r} {count} times")
    return names


def validate_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` without surrounding whitespace. Raises ValueError if none or one is blank."""
    names = tuple(name.strip() for name in names)
    if not names:
        raise ValueError("expected at least 1 class name, got 0")
    if "" in names:
        raise ValueError(f"the name of class {names.index('')} is blank")
    return names


def match_class_name(name: str, known_names: Collection[str]) -> str:
    """Return the one of `known_names` that differs from `name` only in case and word separators.

    `name` itself is returned if it is known, or if there is not exactly one match.
    """
    if name in known_names:
        return name
    matches = [known for known in known_names if _normalize_name(known) == _normalize_name(name)]
    return matches[0] if len(matches) == 1 else name


def _normalize_name(name: str) -> str:
    return re.sub(r"(?<=\w)[ _-](?=\w)", " ", unicodedata.normalize("NFKC", name).casefold())
