"""Networks and methods from installed packages, found by entry point. A study names one as `plugin:NAME`."""

import re
from importlib.metadata import entry_points
from typing import Any

from crossmix_common.core.errors import CrossmixError

PLUGIN_PREFIX = "plugin:"
NETWORK_GROUP = "crossmix.networks"
METHOD_GROUP = "crossmix.methods"


def get_plugin_name(value: object) -> str | None:
    """Return NAME if `value` is `plugin:NAME` in lower case, and otherwise None."""
    match = re.fullmatch(rf"{PLUGIN_PREFIX}([a-z0-9][a-z0-9_.-]{{0,63}})", str(value))
    return match[1] if match else None


def is_plugin_installed(group: str, name: str) -> bool:
    """Read package metadata only. No plug-in is imported."""
    return name in entry_points(group=group).names


def load_plugin(group: str, value: str) -> Any:
    """Import the object that `value`, such as `plugin:tiny-cnn`, names in the entry point `group`."""
    name, installed = value.removeprefix(PLUGIN_PREFIX), entry_points(group=group)
    if name not in installed.names:
        raise CrossmixError(
            f"No installed package provides '{name}' in the entry point group {group}. Install it, or use "
            f"one of those installed: {', '.join(sorted(installed.names)) or 'none'}."
        )
    return installed[name].load()
