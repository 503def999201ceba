"""What the sections share: inputs, yolod servers, the time limit, and the results so far."""

import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import inputs
from benchmarks.load import LoadResult, run_load, wait_until_drained
from benchmarks.tables import Target
from tests.support.servers import Server, run_yolod

DEFAULT_VARIANT, GPU_DECODER_VARIANT = "default settings", "--decoder gpu"
VARIANTS = (DEFAULT_VARIANT, GPU_DECODER_VARIANT)
CONNECTION_COUNTS = dict(zip(inputs.JPEG_NAMES, (512, 256, 64), strict=True))
REHEARSAL_COUNT = 2  # of connections, and of generated images


@dataclass
class SuiteContext:
    image_directory: Path
    directory: Path  # for temporary files
    duration: int  # of the shortest runs, in seconds
    time_limit: int  # in seconds
    is_rehearsal: bool
    exit_stack: ExitStack
    start_time: float = field(default_factory=time.monotonic)
    figures: dict[str, dict[Target, float]] = field(default_factory=lambda: defaultdict(dict))
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    shared_servers: dict[str, Server] = field(default_factory=dict)  # by variant
    _input_sets: dict[str, list[Path]] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return "cpu" if self.is_rehearsal else "cuda:0"

    def get_remaining_time(self) -> float:
        return self.start_time + self.time_limit - time.monotonic()

    def print_row(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start_time:3.0f} s] {text}", flush=True)

    def add_warning(self, text: str) -> None:
        """Print `text` now, and again below the final table."""
        self.warnings.append(text)
        self.print_row(text)

    @contextmanager
    def isolate_failure(self, name: str) -> Iterator[None]:
        """Record and suppress an exception, so that the steps after step `name` still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(name)
            self.add_warning(f"FAILED: {name}: {repr(error)[:200]}")

    def get_input_set(self, name: str) -> list[Path]:
        """Return the paths of input set `name`, generating it on first use."""
        if name not in self._input_sets:
            max_count = REHEARSAL_COUNT if self.is_rehearsal else None
            self._input_sets[name] = inputs.create_input_set(
                name, self.image_directory, self.directory, max_count
            )
        return self._input_sets[name]

    def build_engine_flags(self, decoder: str) -> list[str]:
        """Return the flags that select `decoder`. A rehearsal always decodes on the CPU."""
        if self.is_rehearsal:
            return ["--device", "cpu", "--engine", "eager", "--decoder", "cpu"]
        return ["--decoder", decoder]

    def run_variant(self, variant: str, *flags: object) -> AbstractContextManager[Server]:
        """Return a context that runs yolod as one of VARIANTS, with the further `flags`."""
        decoder = "gpu" if variant == GPU_DECODER_VARIANT else "auto"
        worker_flags = ["--workers", 2] if self.is_rehearsal else []
        return run_yolod(*self.build_engine_flags(decoder), *worker_flags, *flags)

    def measure_load(
        self, server: Server, input_name: str, duration_factor: int = 1, connection_count: int = 0
    ) -> LoadResult:
        """Load and then drain `server`. `connection_count` defaults to CONNECTION_COUNTS."""
        connection_count = connection_count or CONNECTION_COUNTS[input_name]
        duration = self.duration * duration_factor
        if self.is_rehearsal:
            connection_count, duration = min(connection_count, REHEARSAL_COUNT), self.duration
        load = run_load(server, self.get_input_set(input_name), connection_count, duration)
        wait_until_drained(server, self.get_input_set(inputs.SMALL)[0])
        return load


def format_load(load: LoadResult) -> str:
    return (
        f"{load.requests_per_second:,.0f} requests/s, p50 {load.p50_ms:.2f} ms, "
        f"p99 {load.p99_ms:.1f} ms, {load.failure_count} failed, "
        f"wrk used {load.load_generator_cores:.2f} cores"
    )
