"""A parser for Darknet's .cfg files. It rejects every inference option that is not implemented."""

import re
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from model.darknet_layers import Layer
from model.types import Size

SECTION_ALIASES = {"conv": "convolutional", "conn": "connected", "max": "maxpool", "network": "net"}
LIST_OPTIONS = ("anchors", "layers", "mask")
NMS_OPTIONS = ("nms_kind", "beta_nms")
# Options that only Darknet's trainer reads, in the original and in AlexeyAB's fork.
TRAINING_OPTIONS = frozenset(
    """
    absolute adam adversarial_lr angle aspect attention B1 B2 batch bias_match blur burn_in
    burnin_update center class_scale classfix cls_normalizer coord_scale counters_per_class cutmix
    decay delta_normalizer dont_update dropblock dropblock_size dropblock_size_abs
    dropblock_size_rel ema_alpha eps exposure flip focal_loss forced gamma
    gaussian_noise hue ignore_thresh iou_loss iou_normalizer iou_thresh iou_thresh_kind jitter
    label_smooth_eps learning_rate learning_rate_min loss_scale mask_scale max max_batches
    max_chart_loss max_crop max_delta max_ratio min_crop min_ratio mixup momentum mosaic
    mosaic_bound noobject_scale obj_normalizer object_scale objectness_smooth policy power random
    rescore resize resize_step saturation scales sgdr_cycle sgdr_mult smooth step steps
    stopbackward subdivisions thresh train_only_bn truth_thresh use_cuda_graph
    """.split()  # noqa: SIM905
)
# Options that some or all layers do not implement, with the one value that has no effect.
NO_OP_VALUES = {
    "coords": 4,
    "channels": 3,
    **dict.fromkeys(["alpha", "beta", "dilation", "groups", "scale"], 1),
    **dict.fromkeys(
        ["antialiasing", "background", "binary", "flipped", "new_coords", "reverse", "xnor"], 0
    ),
}
_LAYER_ADAPTER: TypeAdapter[Layer] = TypeAdapter(Layer)


@dataclass(frozen=True)
class DarknetCfg:
    input_size: Size
    is_letterboxed: bool
    layers: list[Layer]
    line_numbers: list[int]  # of each layer's section header
    nms_options: dict[str, str]  # accepted, but not applied


@dataclass
class _Section:
    kind: str
    line_number: int
    options: dict[str, str] = field(default_factory=dict)
    option_line_numbers: dict[str, int] = field(default_factory=dict)


def parse_cfg(text: str) -> DarknetCfg:
    """Parse the `text` of a .cfg file.

    Raises:
        ValueError: A line is malformed, or a layer or option is not supported.
    """
    net, *sections = _parse_sections(text)
    nms_options = {
        key: section.options.pop(key)
        for section in sections
        for key in NMS_OPTIONS
        if key in section.options
    }
    input_size, is_letterboxed = _parse_net_section(net)
    layers = [_parse_layer(section) for section in sections]
    line_numbers = [section.line_number for section in sections]
    return DarknetCfg(input_size, is_letterboxed, layers, line_numbers, nms_options)


def _parse_sections(text: str) -> list[_Section]:
    sections: list[_Section] = []
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line = re.sub(r"[#;].*|\s", "", raw_line)
        if header := re.fullmatch(r"\[(.*)\]", line):
            sections.append(_Section(SECTION_ALIASES.get(header[1], header[1]), line_number))
        elif sections and "=" in line:
            key, _, value = line.partition("=")
            sections[-1].options.setdefault(key, value)  # as in Darknet, the first value wins
            sections[-1].option_line_numbers.setdefault(key, line_number)
        elif line:
            raise ValueError(
                f"line {line_number}: expected [section] or key=value, got {raw_line[:40]!r}"
            )
    if len(sections) < 2 or sections[0].kind != "net":
        raise ValueError("expected a [net] section followed by at least one layer")
    return sections


def _is_ignored_option(key: str, value: str) -> bool:
    return key in TRAINING_OPTIONS or bool(
        key in NO_OP_VALUES and re.fullmatch(rf"{NO_OP_VALUES[key]}(\.0*)?", value)
    )


def _build_unsupported_option_error(section: _Section, key: str) -> ValueError:
    line_number, value = section.option_line_numbers[key], section.options[key]
    return ValueError(f"line {line_number}: {key}={value} in [{section.kind}] is not supported")


def _parse_net_section(net: _Section) -> tuple[Size, bool]:
    """Return the input's (width, height), and whether images are letterboxed."""
    known_keys = ("width", "height", "letter_box", "scale")  # `scale` is of the learning rate
    for key, value in net.options.items():
        if key not in known_keys and not _is_ignored_option(key, value):
            raise _build_unsupported_option_error(net, key)
    width, height = (net.options.get(key, "") for key in ("width", "height"))
    if not (width.isdecimal() and height.isdecimal() and int(width) and int(height)):
        raise ValueError(
            f"line {net.line_number}: width and height in [net] must be positive integers, "
            f"got {width!r} and {height!r}"
        )
    return (int(width), int(height)), net.options.get("letter_box", "0") != "0"


def _parse_layer(section: _Section) -> Layer:
    options = {
        key: value.strip(",").split(",") if key in LIST_OPTIONS else value
        for key, value in section.options.items()
        if not _is_ignored_option(key, value)
    }
    try:
        return _LAYER_ADAPTER.validate_python(options | {"kind": section.kind}, by_name=False)
    except ValidationError as error:
        location = error.errors()[0]["loc"]  # (kind, key, ...), or empty for an unknown kind
    if not location:
        raise ValueError(f"line {section.line_number}: the layer [{section.kind}] is not supported")
    key = str(location[1])
    if key not in section.options:
        raise ValueError(f"line {section.line_number}: [{section.kind}] requires the option {key}")
    raise _build_unsupported_option_error(section, key)
