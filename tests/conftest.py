import os
from pathlib import Path

import pytest
from hypothesis import settings

import crossmix_common  # noqa: F401  (switches off Flower's telemetry)

os.environ["CROSSMIX_DEVICE"] = "cpu"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real():
    """Public CT files, kept beside the checkout."""
    directory = Path(__file__).parents[2] / "shared" / "real"
    if not directory.is_dir():
        pytest.skip("no public CT files beside the checkout")
    return directory


@pytest.fixture(scope="session")
def tiny_sites(tmp_path_factory):
    """Three one-class sites. Tests only read them."""
    from support.tiny import write_sites

    return write_sites(tmp_path_factory.mktemp("tiny") / "sites", count=30)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Under the default policy: three one-class sites, and one with both that only evaluates."""
    from support.audited import ODD_CLASS, ODD_SITE, run_federation, write_federation
    from support.tiny import tiny_study

    root = tmp_path_factory.mktemp("finished")
    sites = {"north": {ODD_CLASS: 70}, "south": {"normal": 70}, ODD_SITE: {"normal": 30}}
    write_federation(root, sites | {"judge": {ODD_CLASS: 25, "normal": 30}})
    study = tiny_study(positive=ODD_CLASS, holdout=0.4, training={"rounds": 25})
    return run_federation(root, study, {"judge": {"evaluation_only": True}})
