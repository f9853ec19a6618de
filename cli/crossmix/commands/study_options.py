"""The options that describe a study and its run."""

import functools
from collections.abc import Callable
from typing import Any

import click

from crossmix.commands.options import DIRECTORY_TO_WRITE, FILE_TO_READ, PATH_TO_READ

metrics_port = click.option(
    "--metrics-port",
    type=click.IntRange(1, 65535),
    envvar="CROSSMIX_METRICS_PORT",
    show_envvar=True,
    help="Serve Prometheus metrics on this port.",
)

run_directory = click.option(
    "--out",
    "output_directory",
    type=DIRECTORY_TO_WRITE,
    required=True,
    help="The run's directory. Give the same one again to resume.",
)

config_option = click.option("--config", type=FILE_TO_READ, help="A study.toml.")
site_option = click.option(
    "--site", "site_names", metavar="SITE", multiple=True, help="Use only this site. It can be repeated."
)
trained_at_option = click.option(
    "--trained-at",
    metavar="SITE",
    multiple=True,
    help="A site that trained MODEL, if MODEL does not record it. It can be repeated.",
)


def study_options(command: Callable[..., None]) -> Callable[..., None]:
    """Pass the command the `study` that these options describe, and the weights of its `models`."""

    @config_option
    @click.option("--method", help="How to keep the model from learning the scanner.  [default: restyle]")
    @click.option("--preset", metavar="cpu|gpu|paper", help="Grid, network and schedule.  [default: cpu]")
    @click.option("--positive", metavar="CLASS", help="Score this class against the rest.")
    @click.option("--seed", type=int, help="[default: 0]")
    @click.option("--rounds", type=int, help="Override the preset's number of rounds.")
    @click.option("--no-lung-mask", is_flag=True, help="Use whole scans, as for crops or other organs.")
    @site_option
    @click.option(
        "--init", type=PATH_TO_READ, metavar="MODEL", help="Start from a model or a safetensors file."
    )
    @trained_at_option
    @click.option("--count-only", is_flag=True, help="Only ask the sites how many scans the study would get.")
    @functools.wraps(command)
    def with_study(rounds: int | None, no_lung_mask: bool, count_only: bool, **options: Any) -> None:
        from crossmix_common.models.reuse import load_study

        overrides = {
            key: options.pop(key)
            for key in ("config", "init", "trained_at", "method", "preset", "positive", "seed")
        }
        study, models = load_study(
            evaluate=options.pop("evaluate", ()),
            kind="count" if count_only else None,
            sites=options.pop("site_names") or None,
            preparation={"lung_mask": False} if no_lung_mask else None,
            training=None if rounds is None else {"rounds": rounds},
            **overrides,
        )
        command(study=study, models=models, **options)

    return with_study
