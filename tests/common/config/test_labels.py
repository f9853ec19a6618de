import tomllib

import pytest

from crossmix_client.inference.evaluate import evaluate_model
from crossmix_common.config.labels import are_spellings
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from support.audited import random_model, run_federation, write_federation
from support.tiny import tiny_study

SITES = {"north": {"covid": 5}, "south": {"normal": 5}, "west": {"normal": 5}}


@pytest.mark.parametrize(
    "pair",
    [
        "covid/covid-19",
        "covid19/covid_19",
        "covid/sars-cov-2",
        "covid/covid+",
        "covid/covid positive",
        "non-covid/noncovid",
        "non-covid/no covid-19",
        "normal/normals",
        "normal/nromal",
        "tumor/tumour",
        "pneumonia/pnemonia",
        "pneumonía/pneumonia",
        "grade 1/grade1",
    ],
)
def test_spellings_of_one_class(pair):
    first, second = pair.split("/")
    assert are_spellings(first, second) and are_spellings(second, first)


@pytest.mark.parametrize(
    "labels",
    [
        "covid/non-covid/cap/normal/abnormal/post-covid",
        "grade1/grade2/grade12/grade1.2",
        "covid+/covid-",
        "positive/negative/0/1/-1",
        "typical/atypical",
        "stage i/stage ii/stage iii/stage iia/stage iiia",
        "nsclc/sclc/luad/lusc",
        "micronodule/macronodule/groupa/groupb",
        "<6mm/>6mm",
        "hypodense/hyperdense",
        "肺炎/正常",
    ],
)
def test_distinct_classes(labels):
    names = labels.split("/")
    assert not [(a, b) for a in names for b in names if a != b and are_spellings(a, b)]


def read_suggested_mapping(error):
    message = str(error.value)
    return tomllib.loads(message[message.index("[labels]") :])["labels"]


@pytest.mark.parametrize("settings", [{}, {"evaluation_sites": ["east"]}, {"classes": ["covid", "normal"]}])
def test_a_second_spelling_is_refused_with_its_mapping(tmp_path, settings):
    write_federation(tmp_path, SITES | {"east": {"COVID-19": 5, "normal": 5}})
    with pytest.raises(CrossmixError, match=r"'covid-19' \(east\) looks like a spelling of 'covid'") as error:
        run_federation(tmp_path, tiny_study(positive="covid", **settings))
    assert read_suggested_mapping(error) == {"covid-19": "covid"}
    assert not (tmp_path / "run/run.json").exists()


def test_the_study_and_a_site_map_labels(tmp_path):
    write_federation(tmp_path, SITES | {"east": {"COVID-19": 5, "Healthy": 6, "unsure": 7}})
    settings = {"positive": "covid", "evaluation_sites": ["east"], "training": {"rounds": 1}}
    study = tiny_study(labels={"COVID-19": "Covid", "unsure": ""}, **settings)
    assert study.digest != tiny_study(**settings).digest
    with pytest.raises(CrossmixError, match="Site east has labels that the model does not know: healthy"):
        run_federation(tmp_path, study)
    (tmp_path / "sites/east/label-map.toml").write_text('[labels]\nHealthy = "normal"\n')
    outcome = run_federation(tmp_path, study)
    assert outcome.report.sites["east"].held_out == {"covid": 5, "normal": 6}
    assert outcome.directory.read_manifest().study == study


@pytest.mark.parametrize(
    ("labels", "message"),
    [({"a": "b", "b": "c"}, "itself mapped"), ({"A": "b", "a": "c"}, "to both"), ({"a": ["b"]}, "the form")],
)
def test_an_ambiguous_mapping_is_refused(labels, message):
    with pytest.raises(CrossmixError, match=message):
        StudyConfig.from_preset(labels=labels)


def test_evaluate_applies_the_same_rule(tmp_path):
    write_federation(tmp_path, {"data": {"covid": 2, "covid-19": 3, "normal": 2, "cap": 1}})
    data, model = tmp_path / "sites/data", random_model(("covid", "normal"), "covid")
    with pytest.raises(CrossmixError, match="does not know: cap, covid-19") as error:
        evaluate_model(model, data)
    (data / "label-map.toml").write_text(str(error.value).partition("\n\n")[2])
    scores = evaluate_model(model, data).scores
    assert {name: row.patients for name, row in scores.classes.items()} == {"covid": 5, "normal": 2}
