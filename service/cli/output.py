"""The standard output and standard error of commands."""

import os
import sys

from tqdm import tqdm

from model.files import OutputError, convert_write_errors


def print_line(text: str) -> None:
    """Print and flush `text`, above any progress bar. Raises OutputError if the write fails."""
    try:
        with convert_write_errors("the standard output"):
            tqdm.write(text)
            sys.stdout.flush()
    except OutputError:
        # Python would retry the buffered text at exit, print a second error and exit with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def print_warning(source: str, message: str) -> None:
    """Print `message` about the input `source` to the standard error, above any progress bar."""
    tqdm.write(f"yolod: {source!r}: {message}", sys.stderr)
