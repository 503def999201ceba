"""The shipped Prometheus configuration, alerts and dashboard, against real Prometheus."""

import json
import re
import shutil
import subprocess

from tests.support.images import CAT_JPEG
from tests.support.programs import find_executable
from tests.support.servers import ROOT, find_free_port, run_server, wait_until

CONFIGURATION = ROOT / "docker/prometheus"
DASHBOARD = ROOT / "docker/grafana/provisioning/dashboards/yolod.json"


def test_alert_rules_pass_promtool_tests():
    command = [find_executable("promtool"), "test", "rules", CONFIGURATION / "alerts_test.yml"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_every_dashboard_query_has_data_under_traffic(server, tmp_path):
    shutil.copytree(CONFIGURATION, tmp_path, dirs_exist_ok=True)
    file, port = tmp_path / "prometheus.yml", find_free_port()
    text = file.read_text().replace("yolod:8000", f"127.0.0.1:{server.port}")
    file.write_text(text.replace("scrape_interval: 5s", "scrape_interval: 250ms"))
    command = [
        find_executable("prometheus"),
        f"--config.file={file}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    has_gpu = server.http.get("/v1/model").json()["device"] != "cpu"

    with run_server(command, port, "/-/ready") as prometheus:

        def query_values(query):
            query = query.replace("$__rate_interval", "1m")
            response = prometheus.http.get(
                "/api/v1/query", params={"query": query}
            ).raise_for_status()
            rows = response.json()["data"]["result"]
            return [float(row["value"][1]) for row in rows if row["value"][1] != "NaN"]

        def send_and_observe_traffic():
            for body in (CAT_JPEG, b"not an image"):
                server.http.post("/v1/detect", content=body)
            return sum(query_values("increase(yolod_batch_size_count[1m])")) > 5

        wait_until(send_and_observe_traffic)
        for query in queries:
            assert bool(query_values(query)) == (has_gpu or "gpu" not in query), query
        (engine_utilization,) = query_values(next(query for query in queries if "busy" in query))
        assert 0 < engine_utilization <= 1
        (group,) = prometheus.http.get("/api/v1/rules").json()["data"]["groups"]
    documented_alerts = re.findall(r"`(Yolod\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert [rule["name"] for rule in group["rules"]] == documented_alerts
