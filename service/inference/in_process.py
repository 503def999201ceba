"""The `EngineClient` whose engine runs in the calling process."""

from dataclasses import replace

import msgspec

from model.cpu import get_available_cpu_count
from model.engines.devices import resolve_device
from model.processing.preprocessing import EncodedJpeg
from service.inference.client import EngineClient
from service.inference.engine_core import EngineCore, load_configured_detector
from service.inference.executor import DecodeExecutor
from service.inference.messages import EngineDeadError, InferenceRequest, InferenceResult
from service.settings import CommandSettings


class InProcessEngineClient(EngineClient):
    """Submits requests directly to `core`."""

    def __init__(self, core: EngineCore, executor: DecodeExecutor) -> None:
        super().__init__(core.info, executor)
        self._core = core

    @property
    def fatal_error(self) -> EngineDeadError | None:
        return self._core.fatal_error

    async def _infer(self, request: InferenceRequest) -> InferenceResult:
        if isinstance(jpeg := request.image, EncodedJpeg):  # torch wraps only writable arrays
            request = msgspec.structs.replace(request, image=replace(jpeg, data=jpeg.data.copy()))
        future = self._core.submit(request)
        try:
            return await future
        finally:
            self._core.cancel(future)


def create_command_client(settings: CommandSettings) -> EngineClient:
    """Load the model of `settings` for a command, which compiles only the shapes that it uses."""
    device, core_count = resolve_device(settings.device), get_available_cpu_count()
    source = settings.model_source
    detector = load_configured_detector(
        settings, source.location, device, core_count, warm_up=False
    )
    return InProcessEngineClient(EngineCore(detector, source), DecodeExecutor(core_count))
