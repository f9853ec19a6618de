import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from crossmix_lab.simulation.loopback import find_free_port
from support.deploy_tools import MONITORING, find_program, http, read_output, start_process, wait_until


def test_promtool_passes_the_config_and_the_rules():
    read_output("promtool", "check", "config", MONITORING / "prometheus.yml")
    read_output("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_a_webhook_receives_the_cause_and_not_the_inhibited_alert(tmp_path):
    received = queue.Queue()

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        routes = (
            (MONITORING / "alertmanager.yml").read_text().replace("receiver: nobody", "receiver: webhook")
        )
        routes = routes.replace("https://hooks.example.org", f"http://127.0.0.1:{hook.server_port}")
        (tmp_path / "alertmanager.yml").write_text(routes.replace("group_wait: 30s", "group_wait: 1s"))
        address = f"127.0.0.1:{find_free_port()}"
        options = ["--config.file=alertmanager.yml", "--storage.path=data", "--cluster.listen-address="]
        with start_process(
            find_program("prometheus-alertmanager"), *options, f"--web.listen-address={address}", cwd=tmp_path
        ):
            alerts = [
                {"labels": {"alertname": name}} for name in ("CrossmixClassMissing", "CrossmixRunStalled")
            ]
            wait_until(lambda: http.post(f"http://{address}/api/v2/alerts", json=alerts).is_success)
            assert received.get(timeout=60)["groupLabels"] == {"alertname": "CrossmixClassMissing"}
            with pytest.raises(queue.Empty):
                received.get(timeout=0.5)
        hook.shutdown()
