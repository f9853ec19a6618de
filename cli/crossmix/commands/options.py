"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import click

from crossmix_common.core.errors import CrossmixError

Command = TypeVar("Command", bound=Callable[..., Any])
FILE_TO_READ = click.Path(exists=True, dir_okay=False, path_type=Path)
FILE_TO_WRITE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY_TO_READ = click.Path(exists=True, file_okay=False, path_type=Path)
DIRECTORY_TO_WRITE = click.Path(file_okay=False, path_type=Path)
PATH_TO_READ = click.Path(exists=True, path_type=Path)

model_argument = click.argument("model", type=DIRECTORY_TO_READ)
scan_paths_argument = click.argument("paths", metavar="PATH…", nargs=-1, required=True, type=PATH_TO_READ)


class Option(Protocol):
    def __call__(self, command: Command, /) -> Command: ...


def _build_home_option(role: str) -> Option:
    return click.option(
        "--home",
        type=DIRECTORY_TO_WRITE,
        default=f"~/.crossmix/{role}",
        callback=lambda _context, _option, path: path.expanduser(),
        envvar=f"CROSSMIX_{role.upper()}_HOME",
        show_default=True,
        show_envvar=True,
        help=f"The directory that keeps the {role}'s keys and state.",
    )


site_home = _build_home_option("site")
coordinator_home = _build_home_option("coordinator")

site_data = click.option(
    "--data",
    type=DIRECTORY_TO_READ,
    required=True,
    envvar="CROSSMIX_DATA",
    show_envvar=True,
    help="The directory of scans. It is only read.",
)

expected_fingerprint = click.option(
    "--fingerprint",
    help="The fingerprint that the other side read out to you. Without it, you are asked to compare.",
)


def confirm_fingerprint(owner: str, actual: str, expected: str | None) -> None:
    """Authenticate a mailed file by a fingerprint that was received through another channel.

    Args:
        owner: Who wrote the file, for the prompt.
        actual: The file's fingerprint.
        expected: The value of `--fingerprint`. If None, the user is asked to compare.
    """
    from crossmix_common.core import keys

    if expected is None:
        click.echo(f"The fingerprint of {owner} is {actual}")
        try:
            is_match = click.confirm("Did they give you the same one, by phone or in person?")
        except click.Abort:
            raise CrossmixError("Nothing was changed. Answer yes, or pass theirs as --fingerprint.") from None
    else:
        is_match = keys.matches_fingerprint(actual, expected)
    if not is_match:
        raise CrossmixError(
            f"Nothing was changed: the file's fingerprint, {actual}, is not confirmed. "
            "If theirs differs, the file is not theirs. Ask for it again."
        )
