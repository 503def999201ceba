"""The names that datasets give to the files and directories of their splits."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

SPLIT_PATTERNS = {
    "train": "train|training",
    "val": "val|valid|validation",
    "test": "test|testing",
}
# As in val2017, test-dev, custom_val, obj_Test_data and VisDrone2019-DET-val.
PREFIX_PATTERN = r"(.*[-_. \d])?"
SUFFIX_PATTERN = r"([-_. ]?(\d+|dev|data|set|split|images?|imgs?|labels?|annotations?|coco))*"


def parse_split_name(name: str) -> str | None:
    """Return the split that `name` is a synonym of, such as "val" for `Validation`, or None."""
    matches = (key for key, words in SPLIT_PATTERNS.items() if re.fullmatch(words, name.lower()))
    return next(matches, None)


def find_split_in_name(name: str) -> str | None:
    """Like `parse_split_name`, but `name` may have a prefix and a suffix, as in `custom_val2`."""
    for split, words in SPLIT_PATTERNS.items():
        if re.fullmatch(f"{PREFIX_PATTERN}({words}){SUFFIX_PATTERN}", name.lower()):
            return split
    return None


def assign_splits(paths: Sequence[Path]) -> dict[Path, str]:
    """Map each file of `paths` that is under a split's directory to that split.

    Directories that contain all of `paths` are ignored. Of the others, the outermost decides.
    """
    directories = {path.parent for path in paths}
    common_depth = len(Path(os.path.commonpath(directories)).parts) if paths else 0
    splits = {
        directory: next(filter(None, map(find_split_in_name, directory.parts[common_depth:])), None)
        for directory in directories
    }
    return {path: split for path in paths if (split := splits[path.parent])}
