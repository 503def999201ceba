"""The servers that are compared, and the worker settings to sweep for each."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.baselines.models import GPU_ENGINES, READY_MESSAGE
from benchmarks.load import ROUTE
from benchmarks.null_engine import DIRECTORY_VARIABLE, NULL_ENGINE_COMMAND
from tests.support.servers import (
    YOLOD_COMMAND,
    Server,
    build_taskset_prefix,
    find_free_port,
    run_server,
    run_yolod,
    wait_until,
)

READINESS_PATHS = {"fastapi": "/docs", "litserve": "/health", "mosec": "/"}
BASELINE_COMMAND = (sys.executable, "-m", "benchmarks.baselines")
# With a worker per core, the libraries' thread pools would only compete for the cores.
SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}

YOLOD = "yolod"
EAGER_BASELINES = ("FastAPI, eager", "LitServe, eager")
TUNED_BASELINES = ("LitServe, tuned", "mosec, tuned")
SHARED_ENGINE_BASELINE = "LitServe, our engine"


class WorkerSetting(NamedTuple):
    worker_count: int
    max_batch: int = 0  # 0 for yolod's default
    decode_worker_count: int = 0  # of mosec's separate decoding stage


@dataclass(frozen=True)
class ServerConfig:
    name: str
    framework: str  # "yolod", or a key of READINESS_PATHS
    engine: str  # as in BaselineConfig
    settings: Sequence[WorkerSetting]

    @contextmanager
    def run_server(
        self,
        setting: WorkerSetting,
        model_directory: Path,
        cores: Sequence[int] | None = None,
        device: str = "cpu",
    ) -> Iterator[Server]:
        """Run this server, pinned to any `cores`, and yield it once all its workers are ready."""
        prefix = build_taskset_prefix(cores)
        if self.framework == "yolod":
            command = NULL_ENGINE_COMMAND if self.engine == "null" else YOLOD_COMMAND
            flags = "--workers", setting.worker_count, "--device", device
            env = {DIRECTORY_VARIABLE: str(model_directory)}
            with run_yolod(*flags, port=0, program=[*prefix, *command], **env) as server:
                yield server
            return
        port = find_free_port()
        arguments = [self.framework, port, ROUTE, self.engine, device, model_directory, *setting]
        baseline_command = [*prefix, *BASELINE_COMMAND, *arguments]
        env = SINGLE_THREAD_VARIABLES if self.engine in GPU_ENGINES else {}
        process_count = setting.worker_count + setting.decode_worker_count
        with run_server(baseline_command, port, READINESS_PATHS[self.framework], **env) as server:
            wait_until(lambda: server.log_path.read_text().count(READY_MESSAGE) >= process_count)
            yield server


def build_server_configs(core_count: int) -> list[ServerConfig]:
    """Return the servers with real CPU engines, with settings that suit `core_count`."""
    unbatched = [WorkerSetting(1, 1), WorkerSetting(core_count, 1)]
    tuned = [*unbatched, WorkerSetting(core_count, 4), WorkerSetting(core_count + 1, 1)]
    return [
        ServerConfig(YOLOD, "yolod", "yolod", [WorkerSetting(1)]),
        ServerConfig(EAGER_BASELINES[0], "fastapi", "eager", [WorkerSetting(1, 1)]),
        ServerConfig(EAGER_BASELINES[1], "litserve", "eager", unbatched),
        ServerConfig(TUNED_BASELINES[0], "litserve", "tuned", tuned),
        ServerConfig(TUNED_BASELINES[1], "mosec", "tuned", tuned),
        ServerConfig(SHARED_ENGINE_BASELINE, "litserve", "yolod", tuned[1:3]),
    ]


NULL_ENGINE_YOLOD = ServerConfig(YOLOD, "yolod", "null", [WorkerSetting(1)])
NULL_ENGINE_BASELINES = [
    ServerConfig("LitServe", "litserve", "null", [WorkerSetting(1, 1), WorkerSetting(1, 16)]),
    ServerConfig("mosec", "mosec", "null", [WorkerSetting(1, 1), WorkerSetting(1, 16)]),
]
