import json

from benchmarks.baselines.ultralytics_server import configure_offline_mode
from benchmarks.ultralytics_comparison import ONNX_RUNTIME, OPENVINO, format_speedups


def test_speedups_compare_with_fastest_worker_count_of_each_runtime():
    throughputs = {
        "float32": [17, 19],
        "int8": [30, 30],
        f"{ONNX_RUNTIME}, workers=1": [5, 5],
        f"{ONNX_RUNTIME}, workers=2": [9, 11],
        f"{OPENVINO}, workers=1": [15, 15],
        f"{OPENVINO}, workers=2": [12, 12],
    }
    *_, onnx_runtime_row, openvino_row = format_speedups(throughputs, ["float32", "int8"]).split(
        "\n"
    )
    assert onnx_runtime_row.endswith("| at least 2.00x | 1.80x, MISSED | 3.00x, met |")
    assert openvino_row.endswith("| at least 1.00x | 1.20x, met | 2.00x, met |")


def test_offline_mode_disables_analytics_installation_and_telemetry(tmp_path):
    assert configure_offline_mode(tmp_path) == {
        "YOLO_CONFIG_DIR": str(tmp_path),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
    }
    assert json.loads((tmp_path / "Ultralytics/settings.json").read_text()) == {"sync": False}
