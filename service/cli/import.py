"""`yolod import`: convert an ONNX or Darknet model to a yolod model file."""

import sys

from model import checkpoint
from model.conversion.darknet_import import read_darknet
from model.conversion.int8_accuracy import calibrate_if_accurate
from model.engines.factory import try_calibrate_int8
from model.errors import YolodError
from model.files import IMAGE_SUFFIX_PATTERN, find_files, prepare_output_paths
from service.settings import ImportSettings


def run(settings: ImportSettings) -> None:
    """Write the model file `settings.out`. Raises YolodError for invalid inputs."""
    output_path = settings.out
    prepare_output_paths(output_path, overwrite=settings.overwrite)
    model, messages = _read_source(settings)
    if settings.calibrate:
        if not (image_paths := find_files(settings.calibrate, IMAGE_SUFFIX_PATTERN)):
            raise YolodError(f"--calibrate {settings.calibrate} contains no images")
        calibrate = calibrate_if_accurate if model.config.graph else try_calibrate_int8
        model, calibration_message = calibrate(model, image_paths)
        messages.append(calibration_message)
    checkpoint.save(model, output_path)
    print(
        *messages,
        f"Done. Serve it with: yolod serve --model {output_path}",
        sep="\n",
        file=sys.stderr,
    )


def _read_source(settings: ImportSettings) -> tuple[checkpoint.Checkpoint, list[str]]:
    """Read the model that `settings` names, and return it with messages for the user."""
    name = settings.out.stem
    if settings.weights:
        if not settings.names:
            raise YolodError("a Darknet model requires --names")
        if settings.size:
            raise YolodError("--size applies only to ONNX models; edit the .cfg file instead")
        return read_darknet(
            name, settings.source, settings.weights, settings.names, settings.resize
        )
    if settings.source.suffix == ".cfg":
        raise YolodError(f"{settings.source} requires its .weights file as the second argument")
    if settings.source.suffix in (".pt", ".pth"):
        raise YolodError(f"{settings.source} is a PyTorch checkpoint; export it to ONNX first")
    from model.conversion.onnx_import import read_onnx  # only this branch needs the onnx package

    model = read_onnx(name, settings.source, settings.names, settings.resize, settings.size)
    config = model.config
    width, height = config.shapes[0]
    messages = [f"Read {config.network}: {len(config.classes)} classes, input {width}x{height}"]
    if config.license:
        messages.append(f"License: {config.license}")
    return model, messages
