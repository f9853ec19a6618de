import json
import runpy

import pytest
import yaml

from support.deploy_tools import MONITORING, iter_panel_queries, read_output


def test_the_files_are_what_the_sdk_builds(monkeypatch):
    pytest.importorskip("grafana_foundation_sdk")
    monkeypatch.syspath_prepend(MONITORING)
    built = runpy.run_path(str(MONITORING / "build_dashboards.py"))["render_files"]()
    assert built == {file.name: file.read_text() for file in (MONITORING / "dashboards").iterdir()}


@pytest.mark.parametrize("name", ["coordinator.json", "site.json"])
def test_panels_tile_the_page(name):
    positions = [
        panel["gridPos"] for panel in json.loads((MONITORING / "dashboards" / name).read_text())["panels"]
    ]
    cells = [
        (box["y"] + y, box["x"] + x) for box in positions for y in range(box["h"]) for x in range(box["w"])
    ]
    assert sorted(cells) == [(y, x) for y in range(max(cells)[0] + 1) for x in range(24)]


def test_the_run_selector_shows_an_earlier_runs_scores(tmp_path):
    series = {
        'crossmix_run_info{run="old"}': "1x4 stale",
        'crossmix_run_info{run="new"}': "_x5 1x5",
        'crossmix_run_external_score_ratio{score="auc"}': "0.5x4 stale _ 0.75x3",
    }
    cases = []
    for run_id, time, scores in [("old", 9, [0.5]), ("new", 9, [0.75]), (".*", 9, [0.75]), (".*", 6, [])]:
        expression = dict(iter_panel_queries("coordinator.json", run_id=run_id))["External scores"]
        samples = [{"labels": '{score="auc"}', "value": score} for score in scores]
        cases.append({"expr": expression, "eval_time": f"{time}m", "exp_samples": samples})
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    suite = {"tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": cases}]}
    (tmp_path / "selector.yml").write_text(yaml.safe_dump(suite))
    read_output("promtool", "test", "rules", tmp_path / "selector.yml")
