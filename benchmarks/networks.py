"""Measure the parameter count, FLOPs and served requests per second of models."""

import argparse
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import inputs
from benchmarks.load import run_load, wait_until_drained
from benchmarks.tables import format_table
from model import checkpoint, networks
from tests.support.servers import run_yolod


def _measure_model(name: str, image_paths: list[Path], duration: int) -> list[str]:
    config = checkpoint.load(name).config
    width, height = config.shapes[0]
    with torch.device("meta"):
        network = networks.build_network(config).eval()
        with FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, 3, height, width))
    with run_yolod("--model", Path(name).absolute() if Path(name).exists() else name) as server:
        wait_until_drained(server, image_paths[0])
        precision = server.http.get("/v1/model").json()["precision"]
        requests_per_second = run_load(server, image_paths, 8, duration).requests_per_second
    return [
        config.name,
        f"{width}x{height}",
        f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.2f} M",
        f"{counter.get_total_flops() / 1e9:.2f}",
        f"{requests_per_second:.0f} in {precision}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEGs")
    parser.add_argument("models", nargs="+", help="bundled names or model files")
    parser.add_argument("--seconds", type=int, default=5, help="load duration per model")
    args = parser.parse_args()
    image_paths = inputs.create_input_set(inputs.SMALL, args.image_directory, Path())
    rows = [_measure_model(name, image_paths, args.seconds) for name in args.models]
    print(format_table(["Model", "Input", "Parameters", "GFLOP", "Requests/s"], rows))


if __name__ == "__main__":
    main()
