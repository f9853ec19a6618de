"""The build hook that derives the package's dependencies from the roles in pyproject.toml."""

import os
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

ROLES = ("site", "coordinator")


class RoleDependenciesHook(MetadataHookInterface):
    """Selects the dependencies of every role, or only those of CROSSMIX_ROLE, which the images set."""

    def update(self, metadata: dict[str, Any]) -> None:
        role = os.environ.get("CROSSMIX_ROLE")
        if role and role not in ROLES:
            raise ValueError(f"CROSSMIX_ROLE={role!r} is not a role. Unset it, or use one of {ROLES}.")
        groups = tomllib.loads(Path(self.root, "pyproject.toml").read_text("utf-8"))["dependency-groups"]
        selected = ("common", role) if role else groups
        metadata["dependencies"] = sorted({requirement for name in selected for requirement in groups[name]})
