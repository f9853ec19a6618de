"""The runs of a study that declares a sweep."""

from pathlib import Path

from crossmix_common.config.study import StudyConfig
from crossmix_common.core import locks
from crossmix_server.state.run_store import RunStore

SWEEP_MARKER = ".crossmix-sweep"


def plan_runs(study: StudyConfig, output_directory: Path) -> list[tuple[StudyConfig, RunStore]]:
    """Return each run's settings and directory: `output_directory`, or a sweep's numbered subdirectories."""
    if not study.sweep or study.kind != "train":
        return [(study, RunStore(output_directory))]
    locks.create_output_directory(output_directory, SWEEP_MARKER)
    return [
        (run, RunStore(output_directory / f"{number:03}")) for number, run in enumerate(study.list_runs(), 1)
    ]


def find_runs(directory: Path) -> list[Path]:
    """Return the run directories of a sweep's output `directory`, or else `directory` itself."""
    runs = sorted(directory.glob("[0-9][0-9][0-9]")) if (directory / SWEEP_MARKER).exists() else []
    return runs or [directory]
