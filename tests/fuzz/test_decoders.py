import subprocess
import sys
from pathlib import Path

INPUT_COUNT = 1000


def test_mutated_images_decode_or_raise_image_error():
    process = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.decoder_targets", "seeded", str(INPUT_COUNT)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    assert 0.1 < int(process.stdout) / INPUT_COUNT < 0.9  # the mutations reach both outcomes
