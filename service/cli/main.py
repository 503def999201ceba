"""The `yolod` command: flags generated from the settings classes, and one-line errors."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from model.errors import YolodError
from service import settings
from service.cli.urls import redact_url

COMMANDS: dict[str, type[BaseModel]] = {
    "serve": settings.ServeSettings,
    "detect": settings.DetectSettings,
    "train": settings.TrainSettings,
    "eval": settings.EvalSettings,
    "import": settings.ImportSettings,
    "export": settings.ExportSettings,
}
TRAIN_EXTRA_COMMANDS = ("train", "eval", "export")
SERVE_EPILOG = "Each flag has an environment variable: --max-queue is YOLOD_MAX_QUEUE."


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_options(parser: argparse.ArgumentParser, schema: type[BaseModel]) -> None:
    for name, field in schema.model_fields.items():
        if settings.POSITIONAL in field.metadata:
            nargs = None if field.is_required() else "?"
            is_list = get_origin(field.annotation) is list
            parser.add_argument(name, nargs="+" if is_list else nargs, help=field.description)
        elif settings.ENV_ONLY not in field.metadata:
            keywords: dict[str, Any] = {"help": field.description, "required": field.is_required()}
            if settings.REPEATABLE in field.metadata:
                keywords["action"] = "append"
            if field.annotation is bool:
                keywords["action"] = "store_true"
            elif not field.is_required() and field.default not in (None, []):
                keywords["help"] += f" (default: {field.default})"
            alternatives = [item for item in get_args(field.annotation) if item is not NoneType]
            annotation = (
                alternatives[0] if get_origin(field.annotation) is Union else field.annotation
            )
            if get_origin(annotation) is Literal:
                keywords["choices"] = get_args(annotation)
            parser.add_argument(_format_flag(name), default=argparse.SUPPRESS, **keywords)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all subcommands."""
    parser = argparse.ArgumentParser("yolod", description="Object detection with YOLOv1.")
    parser.add_argument("--version", action="version", version=metadata.version("yolod"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, schema in COMMANDS.items():
        epilog = SERVE_EPILOG if name == "serve" else None
        command = commands.add_parser(
            name, help=schema.__doc__, description=schema.__doc__, epilog=epilog, allow_abbrev=False
        )
        _add_options(command, schema)
    return parser


def _format_validation_error(error: ValidationError, arguments: dict[str, Any]) -> str:
    first_error = error.errors()[0]
    if not first_error["loc"]:
        return first_error["msg"].removeprefix("Value error, ")
    name = str(first_error["loc"][0])
    source = _format_flag(name) if name in arguments else f"YOLOD_{name.upper()}"
    return f"{source} is {first_error['input']!r}: {first_error['msg']}"


def _parse_arguments(argv: Sequence[str]) -> dict[str, Any]:
    """Parse `argv`. Only `sources` keeps the credentials of URLs, so no error can quote them."""
    parser = build_parser()
    arguments = vars(parser.parse_args(list(map(redact_url, argv))))
    unredacted = vars(parser.parse_args(argv))
    if "sources" not in arguments:
        return unredacted
    return arguments | {"sources": unredacted["sources"]}


def main(argv: Sequence[str] | None = None, **dependencies: object) -> None:
    """Run the subcommand in `argv`, passing `dependencies` on to its `run` function."""
    arguments = _parse_arguments(sys.argv[1:] if argv is None else argv)
    command = arguments.pop("command")
    try:
        options = COMMANDS[command](**arguments)
    except ValidationError as error:
        sys.exit(f"yolod: {_format_validation_error(error, arguments)}")
    try:
        import_module(f"service.cli.{command}").run(options, **dependencies)
    except BrokenPipeError:  # as after `| head`; Python must not flush into the pipe again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except ModuleNotFoundError as error:
        if command not in TRAIN_EXTRA_COMMANDS:
            raise
        sys.exit(f'yolod: {error}; {command} needs the "train" extra: pip install ".[train]"')
    except (YolodError, OSError) as error:
        sys.exit(f"yolod: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
