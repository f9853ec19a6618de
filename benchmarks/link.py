"""The time and bytes of a whole study, with each site on a 100 Mbit/s link with 40 ms round trips.

    python benchmarks/link.py [--preset gpu]                    seven sites that compute no gradient
    python benchmarks/link.py [--preset gpu] --sites DIRECTORY  real training on DIRECTORY/<site>/…

It runs every round of the preset, with secure aggregation, audit logs and the gateway, and then evaluates
and delivers the model. Needs nginx.
"""

import argparse
import json
import tempfile
from pathlib import Path

from federation import count_weights, run_federation, write_placeholder_sites

from crossmix_common.config.study import StudyConfig

SITE_COUNT = 7


def measure_study(preset: str = "gpu", sites: Path | None = None) -> dict[str, object]:
    study = StudyConfig.from_preset(preset=preset, positive="covid", holdout=None if sites else 0)
    with tempfile.TemporaryDirectory() as scratch:
        data = (
            {path.name: path for path in sorted(sites.iterdir())}
            if sites
            else write_placeholder_sites(Path(scratch, "scans"), SITE_COUNT)
        )
        start, first_round, *_, last_round, end = run_federation(
            study, data, Path(scratch), is_shaped=True, skip_gradients=sites is None
        )
    return {
        "weight_count": count_weights(study),
        "round_count": study.training.rounds,
        "total_s": end.wall_s - start.wall_s,
        "setup_s": first_round.wall_s - start.wall_s,
        "round_s": (last_round.wall_s - first_round.wall_s) / (study.training.rounds - 1),
        "site_bytes": end.site_bytes,
        "coordinator_cpu_s": end.coordinator_cpu_s - start.coordinator_cpu_s,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="gpu")
    parser.add_argument("--sites", type=Path)
    print(json.dumps(measure_study(**vars(parser.parse_args())), indent=2))
