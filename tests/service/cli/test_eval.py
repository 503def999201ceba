import json
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.images import ASTRONAUT_JPEG, CAT, LABELED_IMAGES, encode_image, write_voc


def test_eval_prints_metrics_and_writes_json_and_plot(run_cli, tmp_path):
    split = write_voc(tmp_path, LABELED_IMAGES)
    json_path, plot_path = tmp_path / "a.json", tmp_path / "a.png"
    options = "--engine", "eager", "--coco", "--json-file", json_path, "--plot", plot_path
    error, table = run_cli("eval", split, *options)
    assert error is None
    metrics = json.loads(json_path.read_text())
    assert metrics["photos"] == 2
    assert metrics["mean"] == {"objects": 2, "ap": 100, "ap_all_points": 100}
    assert metrics["coco"]["AP50"] == pytest.approx(100)
    assert "mAP 2 100.00 100.00" in " ".join(table.split())
    assert f"mean IoU of matched boxes {metrics['threshold']['mean_iou']:.3f}" in table
    with Image.open(plot_path) as plot:
        assert plot.width > 400
    assert "exists" in run_cli("eval", split, *options)[0]


def test_eval_rejects_classes_that_model_lacks(run_cli, tmp_path):
    split = write_voc(tmp_path, [(ASTRONAUT_JPEG, [("astronaut", 1, 1, 9, 9)])])
    assert "lacks the classes astronaut" in run_cli("eval", split, "--engine", "eager")[0]


def test_eval_matches_classes_by_map_and_case(run_cli, tmp_path):
    (person_image, [(_, *person_box)]), (cat_image, [(_, *cat_box)]) = sorted(
        LABELED_IMAGES, key=lambda item: item[1][0][0] != "person"
    )
    images = [(person_image, [("Pedestrian", *person_box)]), (cat_image, [("Cat", *cat_box)])]
    options = "--engine", "eager", "--class-map", "Pedestrian=person, sofa=couch"
    error, table = run_cli("eval", write_voc(tmp_path, images), *options)
    assert error is None
    assert "mAP 2 100.00 100.00" in " ".join(table.split())


@pytest.mark.parametrize("class_map", ["a", "a=", "a=b,a=c"])
def test_eval_rejects_malformed_class_map(run_cli, tmp_path, class_map):
    assert f"--class-map is {class_map!r}" in run_cli("eval", tmp_path, "--class-map", class_map)[0]


def test_eval_imports_optional_dependencies_only_for_their_flags(tmp_path):
    script = """
import sys
sys.modules.update(pycocotools=None, matplotlib=None)
from service.cli.main import main
for flags in [], ["--coco"], ["--plot", f"{sys.argv[1]}.png"]:
    try:
        main(["eval", sys.argv[1], *flags])
    except SystemExit as error:
        print(error)
"""
    command = [sys.executable, "-c", script, tmp_path / "absent"]
    errors = subprocess.check_output(command, text=True).splitlines()
    for error, expected in zip(
        errors, ["does not exist", "pycocotools", "matplotlib"], strict=True
    ):
        assert expected in error


def test_eval_applies_tiles_and_roi(run_cli, tmp_path):
    scene = Image.new("RGB", (1920, 1080), "gray")
    scene.paste(CAT.resize((150, 100)), (1460, 700))
    split = write_voc(tmp_path, [(encode_image(scene), [("cat", 1461, 701, 1600, 800)])])

    def evaluate_map(*options):
        error, table = run_cli("eval", split, "--engine", "eager", *options)
        return error or float(table.partition("mAP")[2].split()[1])

    assert evaluate_map("--tiles", 2, "--roi", "1100,500,1920,1080") == 100
    assert evaluate_map("--roi", "0,0,900,500") == 0
    assert "is outside the 1920x1080 image" in evaluate_map("--roi", "2000,0,2100,9")
    assert "--roi is '1,2': expected x1,y1,x2,y2" in evaluate_map("--roi", "1,2")
