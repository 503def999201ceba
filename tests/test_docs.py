import json
import os
import re
import subprocess
import sys

import cv2
import numpy as np
import pytest

from service.cli.main import COMMANDS
from service.settings import ENV_ONLY, POSITIONAL
from tests.support.clients import build_client_env
from tests.support.images import ASTRONAUT_JPEG, CAT_JPEG
from tests.support.programs import find_executable
from tests.support.servers import ROOT

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = [
    pytest.param(language, code, id=f"{page.name}-{number}")
    for page, text in PAGES.items()
    for number, (language, code) in enumerate(
        re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)
    )
    if (language == "python" and "tracker" not in code)
    or (language == "sh" and re.search("curl .*:8000", code))
]


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_documented_example_detects_the_person(server, tmp_path, request, language, code):
    if "yolod_client" in code:
        directory = request.getfixturevalue("generated_client_directory")
        (tmp_path / "yolod_client").symlink_to(directory / "yolod_client")
    (tmp_path / "image.jpg").write_bytes(ASTRONAUT_JPEG)
    (tmp_path / "cat.jpg").write_bytes(CAT_JPEG)
    code = code.replace("8000", str(server.port))
    if language == "sh":
        command = [
            "bash",
            "-euo",
            "pipefail",
            "-c",
            code.replace("curl ", f"{find_executable('curl')} -f "),
        ]
    else:
        command = [sys.executable, "-c", code]
    before = server.get_metric("yolod_detections_total", label="person")
    env = os.environ | {"no_proxy": "*", "KEY": "any"}
    run = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
    )
    assert run.returncode == 0, run.stderr
    assert server.get_metric("yolod_detections_total", label="person") > before


def test_tracking_example_keeps_one_id_across_a_frame_without_detections(server, tmp_path):
    image = cv2.imdecode(np.frombuffer(ASTRONAUT_JPEG, np.uint8), cv2.IMREAD_COLOR)
    frames = [np.roll(image, 8 * index, axis=1) for index in range(4)]
    frames.insert(3, np.zeros_like(image))
    writer = cv2.VideoWriter(
        tmp_path / "video.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 30, (512, 512)
    )
    for frame in frames:
        writer.write(frame)
    writer.release()
    code = re.search(r"```python\n([^`]*tracker[^`]*)```", PAGES[ROOT / "docs/clients.md"])[1]
    command = [sys.executable, "-c", code.replace("8000", str(server.port))]
    output = subprocess.check_output(command, cwd=tmp_path, env=build_client_env(), text=True)
    confirmed_ids = re.findall(r"^(\d+) person", output, re.M)
    assert confirmed_ids == ["0"] * 3  # on each frame with the person but the first


def test_every_route_metric_and_flag_is_documented(server):
    names = {
        *server.http.get("/openapi.json").json()["paths"],
        *re.findall(r"# TYPE (yolod_\w+)", server.http.get("/metrics").text),
        *(
            f"--{name.replace('_', '-')}"
            for settings in COMMANDS.values()
            for name, field in settings.model_fields.items()
            if not {POSITIONAL, ENV_ONLY} & {str(marker) for marker in field.metadata}
        ),
    }
    assert len(names) > 50
    documented_names = set(re.findall(r"[-/\w{}]+", "\n".join(PAGES.values())))
    assert names - documented_names == set()


def test_readme_response_matches_the_server(server):
    expected = json.loads(re.search(r"```json\n(.*?)```", PAGES[ROOT / "README.md"], re.S)[1])
    image = server.http.get("/sample.jpg").content
    actual = server.http.post("/v1/detect?confidence=0.5", content=image).json()
    (expected_detection,), (detection,) = expected.pop("detections"), actual.pop("detections")
    assert actual == expected
    assert detection.keys() == expected_detection.keys()
    assert detection["label"] == expected_detection["label"]
    # int8 rounding differs between CPUs.
    assert detection["score"] == pytest.approx(expected_detection["score"], abs=0.05)
    assert detection["box"] == pytest.approx(expected_detection["box"], abs=8)


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_point_to_existing_files_and_headings():
    links = [
        (page.parent / path if path else page, anchor)
        for page in {*PAGES, *ROOT.glob("*.md")}
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text())
    ]
    assert links
    assert [path for path, _ in links if not path.exists()] == []
    assert [anchor for path, anchor in links if anchor and anchor not in get_anchors(path)] == []


def test_source_paths_in_docs_exist():
    pattern = r"`((?:benchmarks|docker|model|service|tests)/[\w./]+)`"
    paths = re.findall(pattern, "\n".join([*PAGES.values(), (ROOT / "NOTICE.md").read_text()]))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
