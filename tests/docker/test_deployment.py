"""Replicas behind real nginx, and what the deployment files must agree on."""

import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from service.settings import ServeSettings
from tests.support.fake_engine import FAKE_ENGINE_COMMAND
from tests.support.http import connect, get_marker, post_control_image, read_status_code
from tests.support.images import ASTRONAUT_JPEG
from tests.support.programs import find_executable
from tests.support.servers import (
    ROOT,
    YOLOD_COMMAND,
    find_free_port,
    run_server,
    run_yolod,
    wait_until,
)


def test_replicas_behind_nginx_restart_without_a_failed_request(tmp_path):
    proxy_port, ports = find_free_port(), [find_free_port(), find_free_port()]
    site = (ROOT / "docker/nginx.conf").read_text()
    for documented_port, port in zip((8080, 8001, 8002), (proxy_port, *ports), strict=True):
        site = site.replace(f":{documented_port}", f":{port}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temp_paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; pid pid; events {{}} http {{ access_log off; {temp_paths} {site} }}"
    )
    command = [find_executable("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    stop = threading.Event()

    def run_client(marker):
        for _ in range(5000):
            assert (
                get_marker(post_control_image(nginx, delay=0.02, marker=marker).raise_for_status())
                == marker
            )
            if stop.is_set():
                return

    with ExitStack() as stack:

        def start_replica(port):
            return stack.enter_context(
                run_yolod("--drain-delay", 1, port=port, program=FAKE_ENGINE_COMMAND)
            )

        def wait_for_traffic(server):
            wait_until(lambda: server.get_metric("yolod_batch_size_sum") > 10, 30)

        replicas = [start_replica(port) for port in ports]
        nginx = stack.enter_context(run_server(command, proxy_port, "/readyz"))
        with ThreadPoolExecutor(6) as executor:
            clients = [executor.submit(run_client, marker) for marker in range(10, 16)]
            try:
                for replica in replicas:
                    wait_for_traffic(replica)
                    replica.process.terminate()
                    assert replica.process.wait(30) == 0
                    wait_for_traffic(start_replica(replica.port))
            finally:
                stop.set()
        assert [client.exception() for client in clients] == [None] * 6


def test_server_runs_under_a_read_only_root():
    script = (
        "findmnt -rno TARGET | grep -Ev '^/(dev|proc|sys)' | xargs -n1 mount -o remount,bind,ro"
        ' && test ! -w /tmp && exec "$@"'
    )
    read_only = [find_executable("unshare"), "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*read_only, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    temporary_directory = re.search(r"TMPDIR=(\S+)", (ROOT / "Dockerfile").read_text())[1]
    with run_yolod(program=[*read_only, *YOLOD_COMMAND], TMPDIR=temporary_directory) as server:
        response = server.http.post("/v1/detect", content=ASTRONAUT_JPEG)
    assert response.json()["detections"][0]["label"] == "person"


def test_idle_connection_outlasts_the_default_keep_alive_of_uvicorn(server):
    with connect(server) as connection:
        for idle_seconds in (0, 6):  # uvicorn's default is 5 s
            time.sleep(idle_seconds)
            connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
            assert read_status_code(connection) == 200


def test_compose_publishes_ports_on_loopback_only():
    text = (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(text)["services"].values()
    assert {port.split(":")[0] for service in services for port in service["ports"]} == {
        "127.0.0.1"
    }
    assert "PASSWORD" not in text


def test_compose_defaults_equal_the_default_settings():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    variables = services["yolod"]["environment"]
    assert variables
    for name, value in variables.items():
        default = ServeSettings.model_fields[name.removeprefix("YOLOD_").lower()].default
        assert value == f"${{{name}:-{default or ''}}}"


def test_pod_disables_service_links_limits_cpu_and_has_time_to_drain():
    deployment = yaml.safe_load((ROOT / "docker/kubernetes/deployment.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    variables = {item["name"]: item.get("value") for item in pod["containers"][0]["env"]}
    assert pod["enableServiceLinks"] is False
    assert variables.keys() <= {f"YOLOD_{name.upper()}" for name in ServeSettings.model_fields}
    assert "cpu" in pod["containers"][0]["resources"]["limits"]  # it sizes --workers auto
    required_seconds = int(variables["YOLOD_DRAIN_DELAY"]) + 2 * ServeSettings().timeout
    assert pod["terminationGracePeriodSeconds"] > required_seconds
