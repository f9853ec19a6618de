"""The only package that imports Flower beyond `flwr.app`, `flwr.clientapp` and `flwr.serverapp`.

These names are not public API, so the dependency is pinned to `FLOWER_VERSION`. To upgrade, run
`tests/common/transport/test_flower_compat.py` first. There is one module for each role, so that a site
never loads the SuperLink's modules.
"""

FLOWER_VERSION = "1.42.0"
