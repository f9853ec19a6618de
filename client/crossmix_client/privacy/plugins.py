"""A site imports a plug-in only if its policy names it."""

from crossmix_client.privacy.policy import POLICY_FILE, Policy, RequestRejectedError
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.plugins import is_plugin_installed
from crossmix_common.protocol.messages.setup import RejectionCode


def require_plugins(study: StudyConfig, policy: Policy) -> None:
    """Reject `study` unless the plug-ins of all its runs are allowed by `policy` and installed."""
    for group, name in study.list_plugins():
        if name not in policy.plugins:
            raise RequestRejectedError(
                RejectionCode.PLUGIN,
                f'The study needs the plug-in {name}. To allow it, add "{name}" to plugins in {POLICY_FILE}.',
            )
        if not is_plugin_installed(group, name):
            raise RequestRejectedError(
                RejectionCode.PLUGIN,
                f"The study needs the plug-in {name}, and no installed package provides it in the entry "
                f"point group {group}. Install that package beside crossmix.",
            )
