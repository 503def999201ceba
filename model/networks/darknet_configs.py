"""The networks of the three YOLO papers, as lists of layers.

Output layers have placeholder sizes, which `darknet_layers.resize_output_layers` sets.
"""

from collections.abc import Sequence

from model import darknet_layers
from model.config import ModelConfig, Resize
from model.darknet_layers import Layer, Maxpool, Route

MAX_POOL = Maxpool(size=2, stride=2)
OUTPUT_CONV = darknet_layers.Convolutional(activation="linear")


def _build_conv(filters: int, size: int, stride: int = 1, *, norm: bool = True) -> Layer:
    return darknet_layers.Convolutional(
        filters=filters,
        size=size,
        stride=stride,
        pad=True,
        batch_normalize=norm,
        activation="leaky",
    )


def _build_bottlenecks(filters: int, count: int, *, norm: bool = True) -> list[Layer]:
    """Return `count` pairs of a 1x1 convolution to `filters / 2` and a 3x3 one to `filters`."""
    return [_build_conv(filters // 2, 1, norm=norm), _build_conv(filters, 3, norm=norm)] * count


def _build_yolov1() -> list[Layer]:
    """Redmon et al., "You Only Look Once: Unified, Real-Time Object Detection", 2016."""

    layers = [_build_conv(64, 7, 2, norm=False), MAX_POOL, _build_conv(192, 3, norm=False)]
    for stage in [[(256, 1), (512, 1)], [(512, 4), (1024, 1)], [(1024, 2)]]:
        layers.append(MAX_POOL)
        for filters, count in stage:
            layers += _build_bottlenecks(filters, count, norm=False)
    return [
        *layers,
        *(_build_conv(1024, 3, stride, norm=False) for stride in (1, 2, 1, 1)),
        darknet_layers.Connected(output=4096, activation="leaky"),
        darknet_layers.Dropout(),
        darknet_layers.Connected(activation="linear"),
        darknet_layers.Detection(side=7, num=2, sqrt=True),
    ]


def _build_region_head(*anchors: float) -> list[Layer]:
    return [OUTPUT_CONV, darknet_layers.Region(num=5, anchors=anchors, softmax=True)]


def _build_yolov2() -> list[Layer]:
    """Redmon and Farhadi, "YOLO9000: Better, Faster, Stronger", 2017, with its VOC anchors."""
    layers = [_build_conv(32, 3), MAX_POOL, _build_conv(64, 3)]
    for filters, count in [(128, 1), (256, 1), (512, 2), (1024, 2)]:  # Darknet-19
        passthrough_index = len(layers) - 1
        layers += [MAX_POOL, _build_conv(filters, 3), *_build_bottlenecks(filters, count)]
    return [
        *layers,
        _build_conv(1024, 3),
        _build_conv(1024, 3),
        Route(layers=(passthrough_index,)),
        _build_conv(64, 1),
        darknet_layers.Reorg(stride=2),
        Route(layers=(-1, -4)),
        _build_conv(1024, 3),
        *_build_region_head(1.32, 1.73, 3.19, 4.01, 5.06, 8.10, 9.47, 4.84, 11.24, 10.01),
    ]


def _build_yolov2_tiny() -> list[Layer]:
    return [
        *(
            layer
            for filters in (16, 32, 64, 128, 256)
            for layer in (_build_conv(filters, 3), MAX_POOL)
        ),
        _build_conv(512, 3),
        Maxpool(size=2, stride=1),
        _build_conv(1024, 3),
        _build_conv(1024, 3),
        *_build_region_head(1.08, 1.19, 3.42, 4.41, 6.63, 11.38, 9.42, 5.11, 16.62, 10.52),
    ]


def _build_yolov3() -> list[Layer]:
    """Redmon and Farhadi, "YOLOv3: An Incremental Improvement", 2018."""
    anchors = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
    layers, stage_end_indices = [_build_conv(32, 3)], {}
    for filters, count in [(64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)]:  # Darknet-53
        residual = [
            *_build_bottlenecks(filters, 1),
            darknet_layers.Shortcut.model_validate({"from": -3}),
        ]
        layers += [_build_conv(filters, 3, 2), *residual * count]
        stage_end_indices[filters] = len(layers) - 1
    for filters, mask in [(1024, (6, 7, 8)), (512, (3, 4, 5)), (256, (0, 1, 2))]:
        if filters < 1024:
            layers += [Route(layers=(-4,)), _build_conv(filters // 2, 1), darknet_layers.Upsample()]
            layers.append(Route(layers=(-1, stage_end_indices[filters])))
        layers += [
            *_build_bottlenecks(filters, 3),
            OUTPUT_CONV,
            darknet_layers.Yolo(num=9, anchors=anchors, mask=mask),
        ]
    return layers


# By name: the function that builds the layers, and the default side of the square input.
DARKNET_NETWORKS = {
    "yolov1": (_build_yolov1, 448),
    "yolov2": (_build_yolov2, 416),
    "yolov2-tiny": (_build_yolov2_tiny, 416),
    "yolov3": (_build_yolov3, 416),
}


def build_darknet_config(
    name: str,
    network: str,
    classes: Sequence[str],
    layers: Sequence[Layer],
    size: tuple[int, int],
    resize: Resize = "stretch",
) -> ModelConfig:
    """Build a config with Darknet's preprocessing: RGB in [0, 1], padded with mid-gray.

    `name` identifies the model, `network` its architecture, and `size` is the input's (width,
    height).
    """
    return ModelConfig(
        name=name,
        network=network,
        classes=tuple(classes),
        shapes=(size,),
        resize=resize,
        padding=(128, 128, 128),
        mean=(0, 0, 0),
        std=(255, 255, 255),
        layers=tuple(layers),
    )
