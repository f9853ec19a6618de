import sys
import tomllib
from pathlib import Path

import pytest

from crossmix_client.privacy.policy import edit_policy
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.artifact import Model
from crossmix_lab.simulation.runner import simulate
from support.local import LocalFederation
from support.tiny import tiny_study

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
NETWORK = {"kind": "plugin:small-cnn", "arguments": {"width": 12}}


@pytest.fixture(autouse=True)
def example_plugin(tmp_path, monkeypatch):
    """Install the example, with the entry points of its pyproject.toml."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [
        line for group, names in groups.items() for line in (f"[{group}]", *map(" = ".join, names.items()))
    ]
    (metadata := tmp_path / "packages" / "example-1.dist-info").mkdir(parents=True)
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.delitem(sys.modules, "crossmix_example_plugin", raising=False)


def test_the_example_network_and_method_train_a_model(tmp_path, tiny_sites):
    heads = []
    for method in ("plugin:random-offset", "plain"):
        simulate(tiny_sites, tmp_path / method[:5], tiny_study(method=method, network=NETWORK))
        network = Model.load(tmp_path / method[:5]).network
        heads.append(network.head.weight)
    assert heads[0].shape == (2, 12) and heads[0].any() and not heads[0].equal(heads[1])
    assert not list(network.buffers())


def test_a_site_imports_no_plugin_that_its_policy_omits(tmp_path, tiny_sites):
    federation = LocalFederation(tmp_path, tiny_sites, plugins=["random-offset"])
    edit_policy(federation.homes["south"].path, plugins=[])
    with pytest.raises(CrossmixError, match="south lacks a plug-in"):
        federation.run_study(tiny_study(method="plugin:random-offset"))
    assert "crossmix_example_plugin" not in sys.modules


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "plugin:missing"}, "plug-in missing, and no installed package"),
        ({"network": NETWORK | {"arguments": {"depth": 3}}}, "rejects network.arguments"),
        ({"method": "plugin:os:system"}, "there is no method"),
    ],
)
def test_an_unusable_plugin_is_refused_before_training(tmp_path, tiny_sites, settings, message):
    with pytest.raises(CrossmixError, match=message):
        simulate(tiny_sites, tmp_path / "run", tiny_study(**settings))
    assert not (tmp_path / "run" / "run.json").exists()
