import subprocess
import sys

from support.audited import random_model
from support.tiny import run_crossmix, write_scans


def test_predict_reads_in_a_child_process(tmp_path):
    random_model(("covid", "normal")).save(tmp_path / "model")
    scans = write_scans(tmp_path / "scans", "covid", 2)
    result = run_crossmix("predict", tmp_path / "model", scans, "--out", tmp_path / "scores.csv")
    assert result.returncode == 0 and "Scored 2" in result.stdout
    assert result.stderr.count("\n") == 1 and "has no profile" in result.stderr


def test_a_childs_error_is_raised_after_its_items():
    script = """
import os, pytest
from crossmix import CrossmixError
from crossmix.startup import prefetch_while_importing

def generate_then_fail():
    yield os.getpid()
    raise KeyError

with prefetch_while_importing(generate_then_fail) as items, pytest.raises(KeyError):
    assert next(items) != os.getpid()
    next(items)
with prefetch_while_importing(lambda: os._exit(1)) as items, pytest.raises(CrossmixError, match="died"):
    next(items)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_reading_scans_does_not_import_torch():
    modules = "crossmix_client.inference.predict, crossmix_common.models.metadata"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
