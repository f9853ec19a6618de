"""What runs at a hospital: reading scans, the site's policy, training and the agent."""

import crossmix_common  # noqa: F401  (switches off Flower's telemetry)
