import csv
import json
import shutil

import pytest
import tomli_w
from click.testing import CliRunner

from crossmix.main import cli
from crossmix_common.core.errors import CrossmixError
from support.tiny import SETTINGS, run_crossmix, write_scans, write_sites


def run(*arguments):
    return CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)


def list_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "study.toml"
    path.write_text(tomli_w.dumps(SETTINGS))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory, config):
    directory = tmp_path_factory.mktemp("three")
    sites = write_sites(directory / "sites", {"a": "COVID", "b": "normal", "c": "=cap"}, 3)
    (sites / "a" / "COVID" / "broken.nii.gz").write_bytes(b"not a scan")
    before = list_files(sites)
    done = run_crossmix("simulate", sites, "--out", directory / "run", "--config", config)
    assert done.returncode == 0, done.stderr
    assert "a joined with 3 scans, and excluded 1 unreadable" in done.stderr
    assert list_files(sites) == before
    return directory / "run" / "model"


def test_predict_scores_files_and_directories(tmp_path, model, monkeypatch):
    monkeypatch.chdir(write_scans(write_scans(tmp_path, "=new", 2), "one", 1))
    (tmp_path / "=new" / "broken.nii").write_bytes(b"not a scan")
    result = run("predict", model, "=new", "one/scan000.nii", "--out", "scores.csv")
    assert "Skipped =new/broken.nii" in result.stderr
    with (tmp_path / "scores.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["scan", "prediction", "p_=cap", "p_covid", "p_normal", "warnings"]
    assert [row[0] for row in rows] == ["'=new/scan000.nii", "'=new/scan001.nii", "one/scan000.nii"]
    assert all(sum(map(float, row[2:-1])) == pytest.approx(1) for row in rows)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda content: content[:-1] + b"\xff", "damaged"),
        ("model.json", lambda content: content[:20], "damaged"),
        ("model.json", lambda content: content.replace(b'"version": 3', b'"version": 9'), "newer crossmix"),
        (
            "model.json",
            lambda content: content.replace(b'"stem_kernel": 3', b'"stem_kernel": 7'),
            "do not fit",
        ),
    ],
)
def test_a_damaged_model_is_refused(tmp_path, model, name, change, message):
    shutil.copytree(model, tmp_path / "model")
    (tmp_path / "model" / name).write_bytes(change((model / name).read_bytes()))
    with pytest.raises(CrossmixError, match=message):
        run("predict", tmp_path / "model", write_scans(tmp_path, "new", 1), "--out", tmp_path / "scores.csv")
    assert not (tmp_path / "scores.csv").exists()


def test_bad_input_stops_before_training_and_can_be_corrected_in_place(tmp_path, config):
    sites = write_sites(tmp_path / "sites", count=2)
    command = ("simulate", sites, "--out", tmp_path / "run", "--config", config)
    with pytest.raises(
        CrossmixError, match=r"No training site holds the class 'flu'. .* hold: covid, normal"
    ):
        run(*command, "--positive", "flu")
    with pytest.raises(CrossmixError, match="needs partners"):
        run(*command, "--method", "mini")
    (sites / "empty").mkdir()
    with pytest.raises(CrossmixError, match=r"Site empty: .* holds no usable scan"):
        run(*command)
    assert not (tmp_path / "run" / "checkpoints").exists()
    (sites / "empty").rmdir()
    assert run(*command, "--positive", "Covid").exit_code == 0
    assert (
        json.loads((tmp_path / "run" / "model" / "model.json").read_text())["classes"]["positive"] == "covid"
    )


def test_other_directories_are_never_written_to(tmp_path, tiny_sites):
    (tmp_path / "thesis.txt").write_text("mine")
    for out, message in ((tmp_path, "holds other files"), (tiny_sites / "run", "only read")):
        with pytest.raises(CrossmixError, match=message):
            run("simulate", tiny_sites, "--out", out)
    assert list_files(tmp_path) == {tmp_path / "thesis.txt": b"mine"}


def test_an_error_is_one_message_and_a_failing_status(tmp_path, tiny_sites):
    done = run_crossmix("simulate", tiny_sites, "--out", tmp_path / "run", "--preset", "tpu")
    assert (done.returncode, done.stderr) == (
        1,
        "Error: There is no preset 'tpu'. Use one of: cpu, gpu, paper.\n",
    )
