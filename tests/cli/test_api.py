import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomlkit
import torch
from monai.data import MetaTensor
from monai.transforms import Compose
from scipy import ndimage

import crossmix
from support.tiny import SETTINGS, write_scans, write_sites


def test_the_documented_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sites(Path("sites"), count=6)
    for label in ("covid", "normal"):
        write_scans(Path("test"), label, 3, seed=9)
    Path("study.toml").write_text(tomlkit.dumps(SETTINGS))
    manual, names = (Path(__file__).parents[2] / "docs/python.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block, names)
    assert names["report"].config["positive"] == "covid"
    assert len(Path("scores.csv").read_text().splitlines()) == 7
    assert names["sample"]["image"].shape == (1, 16, 12, 8)
    assert names["sample"]["label"].sum() == pytest.approx(1)


def test_importing_loads_nothing_heavy():
    code = "import sys, crossmix.main; sys.exit(bool({'numpy', 'torch', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(hasattr(crossmix, name) for name in crossmix.__all__)


def test_restyling_reaches_the_style_and_repeats_under_a_seed():
    noise = np.random.default_rng(0).normal(0, 80, (2, 1, 32, 32, 12))
    sharp, soft = noise[0], ndimage.gaussian_filter(noise[1], (0, 0.6, 0.6, 0))
    image = MetaTensor(sharp, affine=torch.diag(torch.tensor([2.0, 2, 5, 1])))
    expected = crossmix.scanner_style([soft])
    restyled = crossmix.RandRestyled(styles=[expected], strength=0)({"image": image})["image"]
    before, after = (np.abs(crossmix.scanner_style([each]) - expected).mean() for each in (image, restyled))
    assert after < before / 4
    assert torch.equal(restyled.affine, image.affine)
    chain = Compose([crossmix.RandRestyled()])
    draws = [chain.set_random_state(seed)({"image": sharp})["image"] for seed in (1, 1, 2)]
    assert np.array_equal(draws[0], draws[1]) and not np.array_equal(draws[0], draws[2])


def test_mini_mixes_labels_and_averages_pairs_of_slices():
    own, other = torch.rand(2, 1, 6, 5, 4, generator=torch.Generator().manual_seed(0))
    mini = crossmix.RandMinid(partners=[{"image": other, "label": [0, 1]}], prob=1).set_random_state(0)
    mixed = mini({"image": own, "label": [1, 0]})
    fraction = mixed["label"][0]
    slabs = (fraction * own + (1 - fraction) * other).unflatten(3, (2, 2)).mean(4).repeat_interleave(2, 3)
    assert np.corrcoef(mixed["image"].flatten(), slabs.flatten())[0, 1] == pytest.approx(1)
    with pytest.raises(crossmix.CrossmixError, match="one-hot"):
        mini({"image": own, "label": 1})
    with pytest.raises(crossmix.CrossmixError, match="channel first"):
        mini({"image": own[0], "label": [1, 0]})
