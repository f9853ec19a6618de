"""Each image installs one role's dependencies, so that role's commands must import no others."""

import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.deploy_tools import DEPLOY

PROJECT = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["importlinter"]["root_packages"]
ENTRY_POINTS = {
    "site": [
        "crossmix.commands.site",
        *(f"crossmix.commands.model.{name}" for name in ("convert", "evaluate", "predict")),
        "crossmix_client.methods",  # methods and networks are imported by name
        "crossmix_common",
    ],
    "coordinator": ["crossmix.commands.coordinator", "crossmix_server", "crossmix_common"],
}
UNREACHED_IMPORTS = {"site": {"huggingface_hub"}, "coordinator": set()}
"""Imports inside functions that the role never calls: only the coordinator downloads weights."""


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph(
        *PACKAGES, include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )


@pytest.fixture(scope="module")
def distributions():
    return {module: set(map(canonicalize_name, names)) for module, names in packages_distributions().items()}


def find_missing_imports(graph, distributions, entry_points, groups):
    """Return the third-party modules that `entry_points` import, at any depth, and `groups` do not list."""
    listed = {
        canonicalize_name(Requirement(requirement).name)
        for group in groups
        for requirement in PROJECT["dependency-groups"][group]
    }
    imported = {
        module
        for entry_point in entry_points
        for module in graph.find_upstream_modules(entry_point, as_package=True)
        if module.split(".")[0] not in (*PACKAGES, *sys.stdlib_module_names)
    }
    return {module for module in imported if not distributions.get(module, set()) & listed}


@pytest.mark.parametrize("role", ENTRY_POINTS)
def test_a_role_imports_only_its_dependencies(import_graph, distributions, role):
    missing = find_missing_imports(import_graph, distributions, ENTRY_POINTS[role], ["common", role])
    assert missing == UNREACHED_IMPORTS[role]


def test_a_plain_install_provides_every_import(import_graph, distributions):
    assert not find_missing_imports(import_graph, distributions, PACKAGES, PROJECT["dependency-groups"])


def test_a_missing_dependency_names_the_full_image(tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from crossmix.main import main; main()"
    arguments = ["explain", tmp_path, tmp_path, "--out", tmp_path]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "'matplotlib'" in result.stderr and "--target full" in result.stderr
