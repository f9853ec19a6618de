import re
import signal
import subprocess
import sys

import psutil

from crossmix_common.models.artifact import Model
from support.tiny import run_crossmix


def test_the_demo_stops_everything_on_ctrl_c_and_then_resumes(tmp_path):
    arguments = ("demo", "--out", tmp_path / "demo", "--rounds", "40")
    command = [sys.executable, "-m", "crossmix", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
        try:
            next(line for line in demo.stderr if "joined with" in line)
            children = psutil.Process(demo.pid).children(recursive=True)
            sites = [child for child in children if "crossmix site run" in " ".join(child.cmdline()[:7])]
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stderr.read()
    assert (demo.returncode, len(sites)) == (1, 8)
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)

    done = run_crossmix(*arguments)
    assert done.returncode == 0, done.stderr
    auc = dict(re.findall(r"^  (plain training|crossmix) +([\d.]+)", done.stdout, re.MULTILINE))
    assert float(auc["crossmix"]) > max(0.9, float(auc["plain training"]) - 0.03)
    assert Model.load(tmp_path / "demo" / "run" / "model").classes.reported == ("covid", "other")
