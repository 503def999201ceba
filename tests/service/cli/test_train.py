import subprocess
import sys

import pytest

from model import checkpoint, datasets
from model.training.validation import evaluate_accuracy
from service.cli.main import main
from tests.support.images import LABELED_IMAGES, write_voc
from tests.support.servers import ROOT, find_free_port
from tests.support.training import use_single_thread

NARROW_WIDTHS = (32, 32, 64, 32, 160, 112, 176, 240)


@pytest.fixture(autouse=True)
def single_thread():
    with use_single_thread():
        yield


@pytest.fixture
def split_path(tmp_path):
    return write_voc(tmp_path / "voc", LABELED_IMAGES)


def test_train_writes_a_pruned_int8_model_and_its_curves(run_cli, split_path, tmp_path):
    path, widths = tmp_path / "pets", ",".join(map(str, NARROW_WIDTHS))
    command = "train", split_path, "--out", path, "--size", 96, "--widths", widths
    assert (
        run_cli(*command, "--epochs", 30, "--rate", 2e-3, "--no-augment", "--freeze", 5)[0] is None
    )
    config = checkpoint.load(path).config
    assert (config.classes, config.inner) == (("cat", "person"), NARROW_WIDTHS)
    assert (tmp_path / "pets-curves.png").stat().st_size > 5000
    assert not list(tmp_path.glob("*.resume"))

    error, table = run_cli("eval", split_path, "--model", path, "--device", "cpu")
    assert error is None
    assert table.startswith("pets, openvino int8 on cpu")
    assert float(table.split("mAP")[1].split()[1]) > 90
    assert "exists" in run_cli(*command)[0]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [(("--rate", 1e30), "loss is not finite"), (("--freeze", 6), "has 5 stages")],
)
def test_train_reports_the_error_and_writes_no_model(
    run_cli, split_path, tmp_path, flags, expected_message
):
    error, _ = run_cli("train", split_path, "--size", 64, "--out", tmp_path / "pets", *flags)
    assert expected_message in error
    assert not (tmp_path / "pets").exists()


def test_train_under_torchrun_writes_one_model(resnet18_checkpoint, split_path, tmp_path):
    model = resnet18_checkpoint.with_shapes([(96, 96)])
    start_path, path = tmp_path / "start", tmp_path / "pets"
    checkpoint.save(checkpoint.Checkpoint(model.config, model.weights, {}), start_path)
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {find_free_port()}"
    flags = "--epochs 16 --batch 2 --rate 2e-3 --freeze 5 --no-augment --device cpu"
    command = [sys.executable, *launcher.split(), "-m", "service", "train", split_path]
    command += [*flags.split(), "--start", start_path, "--teacher", start_path]
    command += ["--val", split_path, "--out", path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert (process.stderr.count("on 2 x cpu"), process.stderr.count(": validation mAP")) == (1, 8)
    assert "Done. Validation mAP" in process.stderr
    samples = datasets.load_dataset([split_path], "train").samples
    assert evaluate_accuracy(checkpoint.load(path), samples, "cpu").mean_ap > 90


def test_train_reports_a_short_budget_calibration_and_an_unusable_model(
    resnet18_checkpoint, split_path, tmp_path, capsys
):
    start_path, path = tmp_path / "start", tmp_path / "pets"
    model = resnet18_checkpoint.with_shapes([(64, 64)])
    weights = model.weights | {"output.weight": model.weights["output.weight"] * 0}
    checkpoint.save(checkpoint.Checkpoint(model.config, weights, {}), start_path)
    arguments = ["train", split_path, "--start", start_path, "--minutes", 1e-6, "--out", path]
    main(list(map(str, arguments)))
    log = capsys.readouterr().err
    assert "--minutes 1e-06 is too short" in log
    assert "Calibrating for int8: 100%" in log
    assert log.splitlines()[-1].startswith(f"The model {path} is unusable. Not validated")
