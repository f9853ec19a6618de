"""A whole federation on one machine: synthetic cohorts, simulation and the demo."""

import crossmix_common  # noqa: F401  (switches off Flower's telemetry)
