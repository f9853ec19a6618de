import pytest

from crossmix_common.config.classes import Classes
from crossmix_common.config.presets import PRESETS
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError


def load_study(tmp_path, text, **options):
    (tmp_path / "study.toml").write_text(text, encoding="utf-8-sig")
    return StudyConfig.from_preset(tmp_path / "study.toml", **options)


def test_options_override_the_file_which_overrides_the_preset(tmp_path):
    text = (
        'preset = "GPU"\r\npositive = " COVID"\r\nseed = 4\r\n[training]\r\nrounds = 7\r\nbatch_size = 2\r\n'
    )
    study = load_study(tmp_path, text, seed=5, method=None, training={"batch_size": 3})
    assert (study.positive, study.seed, study.training.rounds, study.training.batch_size) == (
        "covid",
        5,
        7,
        3,
    )
    assert study.network == StudyConfig.from_preset(preset="gpu").network != StudyConfig().network
    assert study.training.learning_rate == PRESETS["gpu"]["training"]["learning_rate"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nglobal_learning_rate = 1", "Remove it, or use one of"),
        ("validation_split = 0.1", "Remove it, or use one of"),
        ("[training]\nlearning-rtae = 1", "Did you mean 'training.learning_rate'"),
        ("rounds = 3", "Did you mean 'training.rounds'"),
        ("[training]\nround = 3", "Did you mean 'training.rounds'"),
        ('method = "magic"', "Use one of: restyle"),
        ('preset = "tpu"', "Use one of: cpu"),
        ("training = 3", "training"),
        ("[training]\nlearning_rate = nan", "training.learning_rate"),
        ("[network]\nwidths = [8]", "one number of blocks"),
        ('positive = "a"\nclasses = ["b", "c"]', "classes does not list"),
        ("method = restyle", "not valid TOML"),
    ],
)
def test_a_wrong_config_names_the_cause(tmp_path, text, message):
    with pytest.raises(CrossmixError, match=message):
        load_study(tmp_path, text)


def test_an_option_does_not_hide_a_wrong_config(tmp_path):
    with pytest.raises(CrossmixError, match="training"):
        load_study(tmp_path, "training = 3", training={"rounds": 2})


def test_approval_covers_everything_but_the_seed_and_absence_timeout():
    participants = {"a": b"key"}
    approved = StudyConfig.from_preset().compute_fingerprint(participants)
    assert StudyConfig.from_preset(seed=9, absence_timeout_s=1).compute_fingerprint(participants) == approved
    assert StudyConfig.from_preset(method="mini").compute_fingerprint(participants) != approved
    assert StudyConfig.from_preset().compute_fingerprint({"a": b"other"}) != approved
    assert StudyConfig.from_preset().compute_fingerprint(participants | {"b": b"new"}) != approved


def test_reported_classes_weigh_the_same():
    sites = {"a": {"covid": 30}, "b": {"covid": 10, "cap": 5}, "c": {"normal": 500}}
    classes = Classes.from_site_counts(sites.values(), StudyConfig.from_preset(positive="covid"))
    assert classes.reported == ("covid", "other")
    assert classes.compute_site_weights(sites) == {
        "a": {"covid": 0.375},
        "b": {"covid": 0.125, "cap": 0.25},
        "c": {"normal": 0.25},
    }
    assert Classes.from_site_counts(sites.values(), StudyConfig.from_preset()).compute_site_weights(sites)[
        "c"
    ] == {"normal": 1 / 3}
