"""`yolod export`: convert a model to ONNX."""

import sys

import onnxscript  # noqa: F401 (fail early if it is missing; torch imports it after tracing)

from model import checkpoint
from model.conversion.onnx_export import export_onnx
from model.errors import YolodError
from model.files import prepare_output_paths
from service.settings import ExportSettings


def run(settings: ExportSettings) -> None:
    """Write the ONNX file `settings.out`. Raises YolodError for an invalid model or shape."""
    prepare_output_paths(settings.out, overwrite=settings.overwrite)
    model = checkpoint.load(settings.model)
    shapes = {f"{width}x{height}": (width, height) for width, height in model.config.shapes}
    shape_name = settings.shape or next(iter(shapes))
    if shape_name not in shapes:
        raise YolodError(f"--shape must be one of {', '.join(shapes)}, got {shape_name!r}")
    export_onnx(model, shapes[shape_name], settings.out)
    print(f"Wrote {settings.out}, for inputs of {shape_name}", file=sys.stderr)
