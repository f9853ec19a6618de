"""What runs at the coordinator: enrolment, rounds, checkpoints and reports."""

import crossmix_common  # noqa: F401  (switches off Flower's telemetry)
