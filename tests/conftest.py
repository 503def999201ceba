from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings

from model import checkpoint
from model.errors import YolodError
from service.cli.main import main
from tests.support.clients import generate_client
from tests.support.fake_engine import FAKE_ENGINE_COMMAND
from tests.support.http import API_KEY
from tests.support.programs import skip_or_fail
from tests.support.servers import run_yolod

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def resnet18_checkpoint():
    return checkpoint.load("resnet18")


@pytest.fixture(scope="session")
def resnet50():
    try:
        return checkpoint.load("resnet50")
    except YolodError as error:
        if "could not be downloaded" in str(error):
            skip_or_fail("resnet50's backbone")
        raise


@pytest.fixture(scope="session")
def server():
    """The real service, with every default."""
    with run_yolod() as server:
        yield server


@pytest.fixture(scope="session")
def authenticated_server():
    """A service with a key, one allowed origin and the fake engine."""
    with run_yolod(
        "--cors-origins", "https://app.example", program=FAKE_ENGINE_COMMAND, YOLOD_API_KEY=API_KEY
    ) as server:
        yield server


@pytest.fixture(scope="session")
def batching_server():
    """The real engine behind two workers, with batches of several images."""
    with run_yolod("--workers", 2, "--max-batch", 4) as server:
        yield server


@pytest.fixture(scope="session")
def generated_client_directory(server, tmp_path_factory):
    """The directory that holds `yolod_client`, generated from the real service's schema."""
    directory = tmp_path_factory.mktemp("generated")
    generate_client(server, directory)
    return directory


@pytest.fixture
def executor():
    with ThreadPoolExecutor(12) as thread_pool:
        yield thread_pool


@pytest.fixture
def run_cli(capsys):
    """Run a command in this process, and return its error message or None, and its output."""

    def run(*arguments):
        try:
            main(list(map(str, arguments)))
        except SystemExit as error:
            return error.code, capsys.readouterr().out
        return None, capsys.readouterr().out

    return run
