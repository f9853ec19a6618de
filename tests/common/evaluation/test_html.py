import base64
import csv
import re
from pathlib import Path
from xml.etree import ElementTree

from crossmix_common.evaluation.html import write_report
from crossmix_common.evaluation.report import Report
from support.audited import ODD_CLASS


def read_table(finished, name):
    return list(csv.DictReader((finished.directory.path / "publication" / name).read_text().splitlines()))


def test_the_tables_match_the_report(finished):
    scores = finished.report.external.scores
    row = read_table(finished, "scores.csv")[0]
    assert (row["Cohort"], row["Class"]) == ("External validation", f"'{ODD_CLASS}")
    assert float(row["AUC low"]) == round(scores.auc.low, 4)
    confusion = read_table(finished, "confusion-matrix.csv")
    assert confusion[-1]["Cohort"] == "Internal validation (confounded)"
    assert sum(int(count) for row in confusion[:2] for count in list(row.values())[2:]) == scores.patients
    flow = {row["Step"]: int(row["Scans"]) for row in read_table(finished, "participant-flow.csv")}
    assert (flow.pop("Assessed"), sum(flow.values()), flow["External validation"]) == (225, 225, 55)


def test_the_page_embeds_every_file_and_figures_are_valid_svg(finished):
    page = (finished.directory.path / "report.html").read_text()
    links = {
        name: base64.b64decode(data) for name, data in re.findall(r'download="(.+?)" href=".+?,(.+?)"', page)
    }
    assert links == {
        path.name: path.read_bytes() for path in (finished.directory.path / "publication").iterdir()
    }
    figures = {name: ElementTree.fromstring(data) for name, data in links.items() if name.endswith(".svg")}
    assert ODD_CLASS in "".join(figures["roc-external.svg"].itertext())
    assert "(confounded)" in "".join(figures["roc-internal.svg"].itertext())


def test_the_model_card_has_the_verdict_and_only_used_settings(finished):
    card = (finished.directory.path / "model/model-card.md").read_text()
    assert finished.report.headline in card
    assert "| Training rounds | 25 |" in card
    assert not re.search(r"Adasin|Mini|Lung segmentation|(?<!\\)<", card)


def test_reports_of_earlier_releases_render(tmp_path):
    (tmp_path / "model").mkdir()
    paths = list((Path(__file__).parents[2] / "compatibility/stored").rglob("report.json"))
    assert paths
    for path in paths:
        report = Report.model_validate_json(path.read_bytes())
        write_report(tmp_path, report)
        assert report.headline in (tmp_path / "report.html").read_text()
