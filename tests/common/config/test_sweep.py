import pytest

from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages import InvalidMessageError, decode
from crossmix_common.protocol.messages.setup import RegisterRequest

PARTICIPANTS = {"north": b"key"}


def load_study(tmp_path, text):
    (tmp_path / "study.toml").write_text(text)
    return StudyConfig.from_preset(tmp_path / "study.toml")


def send_study(study):
    request = RegisterRequest.model_construct(run="0" * 16, study=study, participants=PARTICIPANTS)
    return decode(request.encode(), RegisterRequest).study


def test_one_fingerprint_covers_exactly_the_declared_runs(tmp_path):
    text = '[sweep]\ntraining.learning_rate = [0.001, 0.01]\n"training.optimiser" = ["Adam", "muon"]\n'
    study = load_study(tmp_path, text)
    runs = [send_study(run) for run in study.list_runs()]
    assert [(run.training.learning_rate, run.training.optimiser) for run in runs] == [
        (0.001, "adam"),
        (0.001, "muon"),
        (0.01, "adam"),
        (0.01, "muon"),
    ]
    fingerprint = study.compute_fingerprint(PARTICIPANTS)
    assert {run.compute_fingerprint(PARTICIPANTS) for run in runs} == {fingerprint}
    assert len({run.digest for run in runs}) == 4
    assert (
        load_study(tmp_path, text.replace("0.01]", "0.02]")).compute_fingerprint(PARTICIPANTS) != fingerprint
    )
    assert runs[3].replace_settings({"training.rounds": 7}).compute_fingerprint(PARTICIPANTS) != fingerprint
    undeclared = study.training.model_copy(update={"learning_rate": 0.5})
    with pytest.raises(InvalidMessageError):
        send_study(study.model_copy(update={"training": undeclared}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[sweep]\nmethod = ["plain", "mini"]', "'method' cannot be swept"),
        ("[sweep]\ntraining.rounds = 3", r"as in training.rounds = \[3\]"),
        ("[sweep]\ntraining.round = [3]", "Did you mean 'training.rounds'"),
        ("[sweep]\ntraining.rounds = [3, -1]", "training.rounds: Input should be greater"),
        ("[sweep]\ntraining.rounds = []", "at least 1 item"),
        (f"[sweep]\nseed = {list(range(11))}\ntraining.rounds = {list(range(1, 11))}", "110 combinations"),
        ('validation_sites = ["a"]\n[sweep]\nevaluation_sites = [["b"], ["a"]]', "both list a"),
        ("sweep = 3", "sweep"),
    ],
)
def test_an_invalid_sweep_names_the_cause(tmp_path, text, message):
    with pytest.raises(CrossmixError, match=message):
        load_study(tmp_path, text).list_runs()


@pytest.mark.parametrize(
    ("rounds", "checkpoint_rounds", "points", "expected"),
    [(100, 10, 4, (30, 60, 90, 100)), (100, 10, 1, (100,)), (5, 10, 10, (5,)), (6, 2, 10, (2, 4, 6))],
)
def test_validation_rounds_are_checkpoint_rounds(rounds, checkpoint_rounds, points, expected):
    training = {"rounds": rounds, "checkpoint_rounds": checkpoint_rounds}
    study = StudyConfig.from_preset(validation_sites=["a"], validation_points=points, training=training)
    assert study.validation_rounds == expected
