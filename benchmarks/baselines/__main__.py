"""Run a baseline server.

Arguments: framework port route engine device model_directory worker_count max_batch
decode_worker_count.
"""

import sys
from importlib import import_module
from pathlib import Path

from benchmarks.baselines.models import BaselineConfig

framework, port, route, engine, device, directory, *counts = sys.argv[1:]
config = BaselineConfig(engine, device, Path(directory), *map(int, counts))
import_module(f"benchmarks.baselines.{framework}_server").serve(config, int(port), route)
