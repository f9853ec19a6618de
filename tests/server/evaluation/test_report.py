import html
import json
import shutil
import subprocess

import pytest

from crossmix.display.outcome import format_outcome
from crossmix_client.inference.evaluate import evaluate_model
from crossmix_client.runtime.delivery import save_results
from crossmix_common.evaluation.html import render_page
from crossmix_common.models.artifact import Model
from crossmix_common.protocol.messages import Array, InvalidMessageError
from crossmix_common.protocol.messages.delivery import FinalModel
from crossmix_server.evaluation.report import downsample_losses
from support.audited import CPU, ODD_CLASS, ODD_SITE


def test_federated_scores_match_local_ones(finished):
    local = evaluate_model(
        Model.load(finished.directory.path, CPU), finished.directory.path.parent / "sites/judge"
    ).scores
    federated, record = finished.report.external.scores, finished.directory.read_status()
    assert (federated.f1, federated.patients) == (local.f1, 55)
    assert record.external == pytest.approx({k: v.value for k, v in local.headline.items()}, abs=0.01)
    assert record.audit["swapped_auc"] == finished.report.shortcut.evidence.swapped_auc.value


def test_confounded_scores_are_labelled_and_never_printed(finished):
    report = finished.report
    assert report.internal.confounded and not report.external.confounded
    assert report.sites["north"].scores.auc is None
    assert (
        report.sites["north"].scores.classes[ODD_CLASS].patients == report.sites["north"].held_out[ODD_CLASS]
    )
    assert report.sites[ODD_SITE].unshown == {"normal": "withheld"}
    printed = format_outcome(finished.directory.path)
    assert "No shortcut found" in printed
    assert printed.count("Sensitivity") == 1
    assert "25 patients" in printed


def test_attendance_and_traffic(finished):
    sites = finished.report.sites
    assert (sites["north"].rounds, sites["judge"].rounds) == ({"classifier": ((1, 25),)}, {})
    assert "Update" in sites["north"].sent_bytes and "Update" not in sites["judge"].sent_bytes
    assert ([item.kind for item in sites["north"].shared], sites["judge"].shared) == (["style"], ())


def test_every_site_receives_the_model_and_report(finished):
    for home in finished.homes.values():
        for name in ("model/weights.safetensors", "report.json", "report.html"):
            kept = home.path / "runs" / finished.report.run / name
            assert kept.read_bytes() == (finished.directory.path / name).read_bytes()


@pytest.mark.parametrize("change", [{"version": 2}, {"losses": [[1, "<b>"]]}, {"page": "<b>"}])
def test_a_site_refuses_a_malformed_report(finished, tmp_path, change):
    report = json.dumps(finished.report.model_dump(mode="json") | change).encode()
    with pytest.raises(InvalidMessageError):
        save_results(tmp_path, None, FinalModel(weights=Array.from_values([]), report=report))
    assert not any(tmp_path.iterdir())


def test_a_long_run_makes_a_small_page(finished):
    losses = downsample_losses([1.0] * 13_500 + [0.5] * 13_500)
    assert (losses[0], losses[-1]) == ((90, 1.0), (27_000, 0.5))
    assert len(render_page(finished.report.model_copy(update={"losses": losses}))) < 100_000


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")
def test_the_page_in_a_browser(finished, tmp_path):
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    address = (finished.directory.path / "report.html").as_uri()
    dom = subprocess.run([*browser, *offline, "--dump-dom", address], capture_output=True, text=True).stdout
    assert dom.index("<h1>No shortcut found</h1>") < dom.index("<table>")
    assert dom.count("<svg") == 6
    assert all(html.escape(name, quote=False) in dom for name in (ODD_SITE, ODD_CLASS))
    assert not any(tag in dom for tag in ("<img", "<i>", "<script", "<link", 'href="http', "url("))
    assert "not a medical device" in dom
