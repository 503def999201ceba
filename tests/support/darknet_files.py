"""Darknet files with random weights, written independently of the importer."""

import struct

import numpy as np

from model.conversion.darknet_import import read_darknet

CLASSES = ("ant", "bee")


def make_conv(filters, size, stride=1, activation="leaky", norm=1, **extra_options):
    options = {"filters": filters, "size": size, "stride": stride, "pad": 1}
    return "convolutional", options | {
        "batch_normalize": norm,
        "activation": activation,
    } | extra_options


def make_output_conv(filters):
    return make_conv(filters, 1, activation="linear", norm=0)


def make_yolo(mask, **extra_options):
    options = {"mask": mask, "anchors": "6,9, 14,11, 25,30, 41,37", "classes": 2, "num": 4}
    return "yolo", options | extra_options


MAX_POOL = "maxpool", {"size": 2, "stride": 2}
REGION = "region", {"anchors": "1.1,0.9, 2.5,3", "classes": 2, "coords": 4, "num": 2, "softmax": 1}
DETECTION = "detection", {"classes": 2, "coords": 4, "side": 2, "num": 3, "sqrt": 1, "rescore": 1}

# By name: the layers, and the (output count, fan-in) of each layer that has weights.
NETWORKS = {
    "v1": (
        [
            make_conv(4, 7, 2),
            MAX_POOL,
            make_conv(6, 3, 2),
            MAX_POOL,
            ("local", {"size": 3, "stride": 1, "pad": 1, "filters": 3, "activation": "leaky"}),
            ("dropout", {"probability": ".5"}),
            ("connected", {"output": 9, "activation": "leaky", "batch_normalize": 1}),
            ("connected", {"output": 68, "activation": "linear"}),
            DETECTION,
        ],
        [(4, 147), (6, 36), (3 * 24, 54), (9, 72), (68, 9)],
    ),
    "v2": (
        [
            *[make_conv(8, 3), MAX_POOL] * 3,
            make_conv(12, 3),
            ("maxpool", {"size": 2, "stride": 1}),
            ("route", {"layers": -4}),
            ("reorg", {"stride": 2}),
            ("route", {"layers": "-1,-3"}),
            make_conv(8, 3),
            make_output_conv(14),
            REGION,
        ],
        [(8, 27), (8, 72), (8, 72), (12, 72), (8, 44 * 9), (14, 8)],
    ),
    "v3": (
        [
            make_conv(8, 3, 2),
            make_conv(8, 3, 2, groups=8),
            make_conv(4, 1),
            make_conv(8, 5, groups=2),
            ("shortcut", {"from": -3, "activation": "linear"}),
            make_conv(6, 3, 2, "relu"),
            ("maxpool", {"size": 5, "stride": 1}),
            make_output_conv(14),
            make_yolo("2,3"),
            ("route", {"layers": -4}),
            ("upsample", {"stride": 2}),
            ("route", {"layers": "-1, 4"}),
            make_output_conv(14),
            make_yolo("0,1"),
        ],
        [(8, 27), (8, 9), (4, 8), (8, 50), (6, 72), (14, 6), (14, 14)],
    ),
    "v4": (
        [
            make_conv(8, 3, 2, "mish"),
            make_conv(12, 3, 2, "mish"),
            ("route", {"layers": -1, "groups": 2, "group_id": 1}),
            make_conv(6, 3, activation="mish"),
            ("shortcut", {"from": -2, "activation": "linear"}),
            ("route", {"layers": -1, "groups": 3, "group_id": 1}),
            make_conv(8, 3, 2),
            ("maxpool", {"size": 13, "stride": 1}),
            ("route", {"layers": "-1,-2"}),
            make_output_conv(14),
            make_yolo("2,3", scale_x_y=1.05),
            ("route", {"layers": 6, "groups": 2}),
            ("upsample", {"stride": 2}),
            ("route", {"layers": "-1, 4"}),
            make_output_conv(14),
            make_yolo("1,2", scale_x_y=1.2),
        ],
        [(8, 27), (12, 72), (6, 54), (8, 18), (14, 16), (14, 10)],
    ),
}
WIDTH, HEIGHT = 96, 64


def format_cfg(layers, **net_options):
    sections = [("net", {"width": WIDTH, "height": HEIGHT, "channels": 3} | net_options), *layers]
    return "".join(
        f"[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in options.items()) + "\n"
        for kind, options in sections
    )


def write(directory, name, version=(0, 2), **net_options):
    """Write the .cfg, .weights and .names files of network `name`, and return their paths."""
    (layers, weight_shapes), rng = NETWORKS[name], np.random.default_rng(0)
    weighted = [layer for layer in layers if layer[0] in ("convolutional", "local", "connected")]
    arrays = []
    for (kind, options), (output_count, fan_in) in zip(weighted, weight_shapes, strict=True):
        bias = rng.normal(0.2, 0.3, output_count)
        weights = rng.normal(0, fan_in**-0.5, (output_count, fan_in))
        scale, mean = rng.uniform(0.7, 1.5, output_count), rng.normal(0, 0.2, output_count)
        variance = rng.uniform(0.5, 1.5, output_count)
        norm = [scale, mean, variance] if options.get("batch_normalize") else []
        if kind == "connected":
            arrays += [bias, weights.T if version[1] > 1000 else weights, *norm]
        else:
            arrays += [bias, *norm, weights]
    header = struct.pack("<iiiq" if version == (0, 2) else "<iiii", *version, 0, 64000)
    paths = [directory / f"{name}.{suffix}" for suffix in ("cfg", "weights", "names")]
    paths[0].write_text(format_cfg(layers, **net_options))
    paths[1].write_bytes(header + b"".join(array.astype("<f4").tobytes() for array in arrays))
    paths[2].write_text("\n".join(CLASSES) + "\n")
    return paths


def make_input_image():
    return np.random.default_rng(1).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def load_darknet(paths):
    return read_darknet("test", *paths)[0]
