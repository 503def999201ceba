"""Ultralytics' `data.yaml`: class names, the paths of the splits and the label layout."""

from dataclasses import dataclass
from pathlib import Path

import yaml
from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from model.class_names import validate_class_names
from model.datasets.split_names import parse_split_name
from model.errors import add_path_to_errors
from model.files import has_suffix

YAML_NULLS = ("", "~", "null", "Null", "NULL", "None")
SOURCES_ADAPTER: TypeAdapter[dict[str, str | list[str]]] = TypeAdapter(dict[str, str | list[str]])


class ConfigFields(BaseModel):
    """The keys of a `data.yaml` other than its splits."""

    names: list[str] | dict[int, str] | None = None
    nc: int | None = Field(default=None, ge=1, le=100_000)
    path: str = ""
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None
    task: str | None = None


@dataclass(frozen=True)
class DataConfig:
    """A validated `data.yaml`."""

    file_path: Path
    fields: ConfigFields
    names: tuple[str, ...]  # by class id; empty if the file has no `names`
    sources: dict[str, list[str]]  # directories and image lists, by split

    def resolve_sources(self, split: str) -> list[Path]:
        """Return the paths of `split`, which may not exist. An absent key gives none."""
        root, base = self.file_path.absolute().parent, self.fields.path.replace("\\", "/")
        paths = []
        for source in self.sources.get(split, []):
            relative_path = source.replace("\\", "/")
            candidates = [
                root / base / relative_path,
                root / relative_path.removeprefix("../"),  # Roboflow writes ../train for ./train
                root / relative_path,
            ]
            if base:  # Ultralytics resolves `path` against the working directory
                candidates.insert(1, Path(base, relative_path).absolute())
            paths.append(next(filter(Path.exists, candidates), candidates[0]))
        return paths


def is_config(path: Path) -> bool:
    """Return whether `path` names a YOLO `data.yaml` file."""
    return has_suffix(path, "ya?ml")


def find_config(directory: Path) -> Path | None:
    """Return the `data.yaml` in `directory`, or else its only YAML file that declares classes.

    Raises:
        YolodError: Several files qualify.
    """
    paths = [path for path in sorted(directory.glob("[!.]*")) if is_config(path)]
    paths = [path for path in paths if path.stem.lower() == "data"] or [
        path
        for path in paths
        if any(line.startswith((b"names:", b"nc:")) for line in path.read_bytes().splitlines())
    ]
    with add_path_to_errors(directory):
        if len(paths) > 1:
            raise ValueError(f"pass one of {', '.join(path.name for path in paths)} instead")
    return paths[0] if paths else None


def read_config(path: Path) -> DataConfig:
    """Read the `data.yaml` at `path`. Raises YolodError if it is invalid."""
    with add_path_to_errors(path):
        try:
            # BaseLoader keeps scalars as strings, so class names such as "no" and "007" survive.
            document = yaml.load(path.read_text("utf-8-sig"), yaml.BaseLoader)
            if not isinstance(document, dict):
                raise ValueError("expected the keys `names`, `train` and `val`")
            document = {key: value for key, value in document.items() if value not in YAML_NULLS}
            fields = ConfigFields.model_validate(document)
            values = SOURCES_ADAPTER.validate_python(
                {key: value for key, value in document.items() if parse_split_name(key)}
            )
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
        except ValidationError as error:
            details = error.errors()[0]
            raise ValueError(f"`{details['loc'][0]}`: {details['msg']}") from None
        sources: dict[str, list[str]] = {}
        for key, value in values.items():
            split_sources = sources.setdefault(parse_split_name(key) or key, [])
            split_sources += [value] if isinstance(value, str) else value
        return DataConfig(path, fields, _order_names(fields.names), sources)


def _order_names(names: list[str] | dict[int, str] | None) -> tuple[str, ...]:
    if not isinstance(names, dict):
        return validate_class_names(names) if names else ()
    class_ids = sorted(names)
    if class_ids != list(range(len(names))):
        raise ValueError(f"the ids in `names` must be 0 to {len(names) - 1}, got {class_ids}")
    return validate_class_names(names[class_id] for class_id in class_ids)
