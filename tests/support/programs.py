"""External programs that tests need."""

import os
import shutil

import pytest


def skip_or_fail(name):
    """CI installs everything that the tests use, so a missing program fails there."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def find_executable(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or skip_or_fail(name)
