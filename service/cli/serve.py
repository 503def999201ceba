"""`yolod serve`."""

import signal
import sys
from typing import TYPE_CHECKING

from service.launcher import launch_server
from service.logging_config import configure_logging
from service.settings import ServeSettings

if TYPE_CHECKING:
    from service.inference.engine_core import DetectorLoader


def run(settings: ServeSettings, load_detector: DetectorLoader | None = None) -> None:
    """Serve until SIGTERM. Tests and benchmarks pass `load_detector` to replace the engine."""
    # A container's first process ignores the signals that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # the supervisor polls for it
    configure_logging(settings.log_level)
    launch_server(settings, load_detector)
