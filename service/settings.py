"""Every option of every command, declared once. Flags and variables both come from here."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    DirectoryPath,
    Field,
    FilePath,
    PositiveInt,
    SecretStr,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

POSITIONAL = "positional"  # marks an argument that takes no flag
REPEATABLE = "repeatable"  # marks a flag whose values accumulate
MAX_MODELS = 64
ENV_ONLY = "environment only"  # marks a secret, which a flag would show in the process list


def _split_commas(value: str | list[str]) -> list[str]:
    text = value if isinstance(value, str) else ",".join(value)
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_class_map(value: str | dict[str, str] | None) -> dict[str, str] | None:
    if not isinstance(value, str):
        return value
    class_map: dict[str, str] = {}
    for pair in _split_commas(value):
        old_name, _, new_name = (part.strip() for part in pair.partition("="))
        if not (old_name and new_name):
            raise ValueError(f"expected OLD=NEW, got {pair!r}")
        if class_map.setdefault(old_name, new_name) != new_name:
            raise ValueError(f"{old_name!r} has two new names")
    return class_map


def _parse_region(text: str | None) -> tuple[float, ...] | None:
    if not text:
        return None
    try:
        x1, y1, x2, y2 = region = tuple(map(float, text.split(",")))
    except ValueError:
        region = (math.nan,)
    if not all(map(math.isfinite, region)):
        raise PydanticCustomError("region", "expected x1,y1,x2,y2 as four finite numbers")
    if x1 >= x2 or y1 >= y2:
        raise PydanticCustomError("region", "the region is empty; expected x1 < x2 and y1 < y2")
    return region


CommaList = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
Device = Annotated[
    str, Field(pattern=r"^(auto|cpu|cuda|cuda:[0-9]+)$", description="auto, cpu, cuda or cuda:N")
]
ModelName = Annotated[str, Field(description="a bundled model's name, or a model file")]
Overwrite = Annotated[bool, Field(description="replace output files that exist")]


class TilingOptions(BaseModel):
    """The options that select which parts of an image the network sees."""

    tiles: int = Field(
        default=1,
        ge=1,
        le=8,
        description="for small objects, add overlapping tiles down to a grid of this size",
    )
    roi: Annotated[
        tuple[float, float, float, float] | None,
        NoDecode,
        BeforeValidator(_parse_region),
        WithJsonSchema({"type": "string"}),
    ] = Field(
        default=None,
        description="detect only in this region, as x1,y1,x2,y2 in the oriented image's pixels",
        json_schema_extra={"default": ""},
    )


class DetectionOptions(TilingOptions, extra="forbid"):
    """The options of a detection, in a query string or on the command line."""

    confidence: float = Field(default=0.25, ge=0, le=1, description="minimum score to report")
    iou: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="IoU above which NMS drops the lower-scoring box of a class",
    )
    classes: CommaList = Field(default=[], description="report only these, separated by commas")
    max_detections: int = Field(
        default=100, ge=1, le=1000, description="maximum number of boxes to report"
    )
    top_k: int = Field(default=3, ge=0, description="class scores to list for each box")


class QueryOptions(DetectionOptions):
    """The options in the query string of a native detection route."""

    model: str = Field(default="", description="a name from /v1/models; the first model if empty")


class ModelSource(NamedTuple):
    """One value of --model."""

    location: str  # a bundled model's name, or a path
    name: str | None = None  # replaces the name in the model file


def _parse_model_sources(value: str | list[str]) -> list[ModelSource]:
    """Parse comma-separated [NAME=]LOCATION items. The path of an existing file is never split."""
    sources = []
    for text in [value] if isinstance(value, str) else value:
        for item in [text] if Path(text).is_file() else _split_commas(text):
            match = re.fullmatch(r"([\w.-]+)=(.+)", item)
            is_named = match and not Path(item).is_file()
            sources.append(
                ModelSource(match[2], match[1]) if match and is_named else ModelSource(item)
            )
    return sources


class EngineSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="YOLOD_", env_ignore_empty=True)

    device: Device = "auto"
    engine: Literal["auto", "eager"] = Field(
        default="auto", description="auto is CUDA or OpenVINO; eager is the slow float32 reference"
    )
    precision: Literal["auto", "int8", "float16", "float32"] = Field(
        default="auto", description="auto is float16 on a GPU and int8 on a CPU"
    )
    decoder: Literal["auto", "cpu", "gpu"] = Field(
        default="auto", description="where baseline JPEGs are decoded"
    )
    max_batch: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="maximum batch size; 32 on a GPU and 1 on a CPU if unset",
    )


class CommandSettings(EngineSettings):
    model: ModelName = "resnet18"

    @property
    def model_source(self) -> ModelSource:
        """The default model of `model`, which may be a server's list from YOLOD_MODEL."""
        return next(iter(_parse_model_sources(self.model)), ModelSource(self.model))


class ServeSettings(EngineSettings):
    """Run the HTTP service."""

    model: Annotated[
        list[ModelSource], NoDecode, BeforeValidator(_parse_model_sources), REPEATABLE
    ] = Field(
        default=cast(list[ModelSource], "resnet18"),
        min_length=1,
        max_length=MAX_MODELS,
        description="a bundled model, a model file or NAME=PATH; repeat it to serve several",
    )
    host: str = Field(default="127.0.0.1", description="address to listen on")
    port: int = Field(default=8000, ge=0, le=65535, description="port to listen on; 0 picks one")
    workers: Annotated[int, Field(ge=1)] | Literal["auto"] = Field(
        default="auto", description="HTTP worker processes; auto is 1 on a CPU, and more on GPUs"
    )
    max_queue: int = Field(default=256, ge=1, description="images that a worker holds at once")
    max_upload: ByteSize = Field(
        default="64MiB", gt=0, description="maximum size of a request body"
    )  # type: ignore[assignment]
    timeout: float = Field(
        default=30, gt=0, le=86400, description="seconds for an upload, and again for its result"
    )
    watchdog: float = Field(
        default=60, gt=0, le=86400, description="seconds after which one batch counts as hung"
    )
    drain_delay: int = Field(
        default=0, ge=0, description="seconds to keep serving after SIGTERM, while /readyz fails"
    )
    api_key: Annotated[SecretStr | None, ENV_ONLY] = None
    api_key_file: FilePath | None = Field(
        default=None, description="file with the key that clients must send; or set YOLOD_API_KEY"
    )
    cors_origins: CommaList = Field(default=[], description="web origins that may call the service")
    log_level: Literal["info", "warning", "error"] = Field(
        default="info", description="info logs every request"
    )

    @model_validator(mode="after")
    def _read_api_key(self) -> Self:
        if self.api_key_file and self.api_key:
            raise ValueError("give YOLOD_API_KEY or --api-key-file, not both")
        if self.api_key is not None:
            self.api_key = _validate_api_key(self.api_key.get_secret_value())
        self.reload_api_key()
        return self

    def reload_api_key(self) -> None:
        """Read `api_key_file`, if set. On `OSError` or `ValueError`, the key stays as it was."""
        if self.api_key_file:
            self.api_key = _validate_api_key(self.api_key_file.read_text("utf-8-sig", "replace"))


def _validate_api_key(text: str) -> SecretStr:
    key = text.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("the API key must be one line of ASCII text, and not blank")
    return SecretStr(key)


class DetectSettings(CommandSettings, DetectionOptions):
    """Detect objects in images, directories, videos or a camera, and print JSON Lines."""

    sources: Annotated[list[str], POSITIONAL] = Field(
        description="images, directories of images, video files, camera:N, an RTSP or HTTP MJPEG "
        "URL, or - for an image on the standard input"
    )
    save: Path | None = Field(default=None, description="directory for annotated images and videos")
    show: bool = Field(default=False, description="show a live window; Escape or Q closes it")
    frame_stride: int = Field(default=1, ge=1, description="process every Nth frame of a video")
    format: Literal["coco", "yolo"] | None = Field(
        default=None, description="make --save write a model-labeled dataset in this format"
    )

    @model_validator(mode="after")
    def _validate_format(self) -> Self:
        if self.format and not self.save:
            raise ValueError("--format needs --save DIRECTORY, to write the dataset to")
        return self


class DataSettings(BaseModel):
    data: Annotated[list[Path], POSITIONAL] = Field(
        description="a data.yaml, a COCO .json, a VOC split list, or a directory with labels"
    )
    names: FilePath | None = Field(default=None, description="class names of YOLO text labels")
    images: DirectoryPath | None = Field(
        default=None, description="directory of the images, if they are not found near the labels"
    )
    class_map: Annotated[dict[str, str] | None, NoDecode, BeforeValidator(_parse_class_map)] = (
        Field(default=None, description="rename or merge the dataset's classes: OLD=NEW,OLD=NEW")
    )
    classes: CommaList = Field(default=[], description="use only these, separated by commas")
    skip_invalid: bool = Field(
        default=False, description="skip images that are invalid or have an invalid label"
    )
    overwrite: Overwrite = False


class EvalSettings(CommandSettings, TilingOptions, DataSettings):
    """Measure a model's AP on labeled images, through the serving pipeline."""

    split: Literal["train", "val", "test"] = Field(
        default="val", description="of a dataset that has splits"
    )
    confidence: float = Field(
        default=0.25, ge=0, le=1, description="threshold for precision, recall and mean IoU"
    )
    coco: bool = Field(default=False, description="give COCO's AP too")
    json_file: Path | None = Field(default=None, description="file to write the metrics to")
    plot: Path | None = Field(default=None, description="image of the precision-recall curves")

    @field_validator("plot")
    @classmethod
    def _validate_plot_suffix(cls, plot: Path | None) -> Path | None:
        if plot and plot.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
            raise ValueError("the name must end in .png, .jpg, .svg or .pdf")
        return plot


class TrainSettings(DataSettings):
    """Train or fine-tune a model. Run the same command again to resume it."""

    out: Path = Field(description="model file to write")
    epochs: float | None = Field(
        default=None,
        gt=0,
        description="training epochs; derived from the data if no budget is given",
    )
    minutes: float | None = Field(
        default=None, gt=0, description="time limit of the whole command, including calibration"
    )
    network: (
        Literal["yolov1-resnet18", "yolov1-resnet50", "yolov1", "yolov2", "yolov2-tiny", "yolov3"]
        | None
    ) = Field(default=None, description="that of --start if unset")
    start: str | None = Field(
        default=None,
        description="a model to fine-tune, a pretrained backbone (imagenet or coco), or random; "
        "if unset, the network's bundled model, or random if it has none",
    )
    size: int | None = Field(
        default=None,
        ge=64,
        multiple_of=32,
        description="input width; if unset, the network's own, or 416 for small objects",
    )
    widths: Annotated[list[PositiveInt], NoDecode, BeforeValidator(_split_commas)] = Field(
        default=[], description="prune a ResNet-18's eight blocks to these numbers of channels"
    )
    freeze: int | None = Field(
        default=None,
        ge=0,
        description="backbone stages to freeze; 3, 5 of a ResNet-50, or 0 from random",
    )
    teacher: str | None = Field(
        default=None, description="a stronger model to distill features from, such as resnet50"
    )
    mosaic: bool = Field(
        default=False, description="apply mosaic and mixup augmentation; helps long runs"
    )
    multi_scale: bool = Field(default=False, description="vary the input size, by 0.75 to 1.45")
    loss: Literal["default", "classic"] = Field(
        default="default",
        description="in the classic loss, an object is assigned to its center cell only",
    )
    no_augment: bool = Field(default=False, description="preprocess each image as for serving")
    val: Path | None = Field(default=None, description="validation data, in any of the formats")
    holdout: float = Field(
        default=0.1, ge=0, le=0.5, description="fraction to validate on, if no such data is given"
    )
    rate: float | None = Field(
        default=None, gt=0, description="peak learning rate; if unset, higher for new classes"
    )
    batch: int | None = Field(
        default=None,
        ge=2,
        description="images per step, for each process; 6 to 24 by dataset size if unset",
    )
    seed: int = Field(default=0, ge=0, description="seed of the order and the augmentation")
    device: Device = "auto"


class ImportSettings(BaseModel):
    """Turn an ONNX YOLO model or a Darknet model into a yolod model."""

    source: Annotated[Path, POSITIONAL] = Field(description="an .onnx file, or a Darknet .cfg file")
    weights: Annotated[Path | None, POSITIONAL] = Field(
        default=None, description="the .weights file of a Darknet model"
    )
    names: Path | None = Field(
        default=None, description="class names, one on each line; the ONNX metadata's if unset"
    )
    out: Path = Field(description="model file to write")
    resize: Literal["stretch", "centred"] | None = Field(
        default=None, description="how images fill the input; the source's own rule if unset"
    )
    size: int | None = Field(
        default=None, ge=32, description="side of a dynamic ONNX input; the metadata's, or else 640"
    )
    calibrate: Path | None = Field(
        default=None, description="a directory of typical images, so that the CPU can use int8"
    )
    overwrite: Overwrite = False


class ExportSettings(BaseModel):
    """Write a model as ONNX, with box decoding included and a dynamic batch."""

    model: ModelName = "resnet18"
    out: Path = Field(description=".onnx file to write")
    shape: str | None = Field(default=None, description="WIDTHxHEIGHT; the model's first if unset")
    overwrite: Overwrite = False
