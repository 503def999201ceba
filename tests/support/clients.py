"""Client libraries that `make test` installs apart, since their requirements conflict with ours."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.programs import skip_or_fail

CLIENTS_DIRECTORY = Path(sys.prefix, "clients")


def build_client_env():
    """Return an environment in which `openapi_python_client` and `trackers` can be imported."""
    if not CLIENTS_DIRECTORY.exists():
        skip_or_fail("openapi-python-client")
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # the generator runs ruff
        "PYTHONPATH": str(CLIENTS_DIRECTORY),
        "no_proxy": "*",
    }


def generate_client(server, output_directory):
    """Write the package `yolod_client` for `server` in `output_directory`. A warning fails."""
    command = [sys.executable, "-m", "openapi_python_client", "generate", "--fail-on-warning"]
    command += ["--url", f"{server.url}/openapi.json", "--meta", "none"]
    run = subprocess.run(
        command, cwd=output_directory, env=build_client_env(), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
