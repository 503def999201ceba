"""The models that one engine holds, and their replacement while it serves."""

import asyncio
import gc
import logging
from collections.abc import Callable
from pathlib import Path

from model.allocator import enable_malloc_trimming
from model.cpu import get_available_cpu_count
from model.errors import YolodError
from service import metrics
from service.inference.engine_core import DetectorLoader, EngineCore
from service.inference.messages import EngineDeadError
from service.settings import ServeSettings

RETIREMENT_MARGIN = 1  # seconds

logger = logging.getLogger("yolod")


class ModelRegistry:
    """Loads each of `settings.model` on `device`, into `cores` in the same order.

    Raises:
        YolodError: If a model cannot be loaded, or two have the same name.
    """

    def __init__(self, settings: ServeSettings, device: str, load_detector: DetectorLoader) -> None:
        self._settings, self._device, self._load_detector = settings, device, load_detector
        self._reload_lock = asyncio.Lock()
        self._file_states = [_get_file_state(source.location) for source in settings.model]
        self.cores: list[EngineCore] = []
        for index in range(len(settings.model)):
            self.cores.append(self._load_core(index))
            metrics.reload_failed.labels(self.cores[index].info.name).set(0)

    @property
    def fatal_error(self) -> EngineDeadError | None:
        """The error that has stopped any of the models permanently."""
        return next((core.fatal_error for core in self.cores if core.fatal_error), None)

    @property
    def retirement_delay(self) -> float:
        """The seconds until every request that has selected a replaced model has ended."""
        return 2 * self._settings.timeout + RETIREMENT_MARGIN  # upload, then result

    async def reload(self, on_replaced: Callable[[int], None]) -> None:
        """Load, warm and verify each model whose file has changed, then call `on_replaced(index)`.

        A model that fails stays as it was, and is logged and flagged in `yolod_reload_failed`.
        """
        async with self._reload_lock:
            for index, source in enumerate(self._settings.model):
                name, file_state = self.cores[index].info.name, _get_file_state(source.location)
                try:
                    if file_state != self._file_states[index]:
                        self.cores[index] = await asyncio.to_thread(self._load_core, index)
                except Exception as error:  # whatever the cause, the old version keeps serving
                    logger.error(
                        "reload failed", extra={"fields": {"model": name, "error": str(error)}}
                    )
                    metrics.reload_failed.labels(name).set(1)
                    continue
                metrics.reload_failed.labels(name).set(0)
                if file_state != self._file_states[index]:
                    self._file_states[index] = file_state
                    self._announce_replacement(index, on_replaced)

    def _announce_replacement(self, index: int, on_replaced: Callable[[int], None]) -> None:
        on_replaced(index)
        info = self.cores[index].info
        logger.info("reloaded", extra={"fields": {"model": info.name, "sha256": info.sha256}})
        delay = self.retirement_delay + RETIREMENT_MARGIN
        asyncio.get_running_loop().call_later(delay, collect_garbage)

    def _load_core(self, index: int) -> EngineCore:
        source, core_count = self._settings.model[index], get_available_cpu_count()
        detector = self._load_detector(self._settings, source.location, self._device, core_count)
        core = EngineCore(detector, source, self._settings.watchdog)
        other_names = [other.info.name for n, other in enumerate(self.cores) if n != index]
        if core.info.name in other_names:
            raise YolodError(
                f"two models are named {core.info.name!r}; rename one with --model NAME=PATH"
            )
        return core


def collect_garbage() -> None:
    """Free all garbage, and exclude the surviving objects from later collections.

    A full collection would otherwise traverse every loaded module, and stall all requests.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    enable_malloc_trimming()


def _get_file_state(location: str) -> tuple[int, ...] | None:
    """Return a value that changes with the file at `location`, or None if there is no file."""
    try:
        status = Path(location).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
