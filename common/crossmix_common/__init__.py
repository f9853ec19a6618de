"""What sites and the coordinator share: config, messages, networks, method maths and model files."""

import os

# Flower reads these on import and otherwise calls out. Every crossmix package imports this one first.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"
