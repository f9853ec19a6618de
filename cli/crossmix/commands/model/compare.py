"""`crossmix compare`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossmix.commands.options import DIRECTORY_TO_READ, DIRECTORY_TO_WRITE
from crossmix.commands.study_options import study_options

if TYPE_CHECKING:
    from crossmix_common.config.study import StudyConfig

METHODS = "fedavg,plain,blind,pooled-mini,mini,restyle"


@click.command()
@click.argument("cohort", type=DIRECTORY_TO_READ)
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY_TO_WRITE,
    default="comparison",
    show_default=True,
    help="Gets table.md, table.csv, plot.png and the runs. Give the same one again to resume.",
)
@click.option(
    "--methods",
    multiple=True,
    metavar="A,B,…",
    help=f"Any of simulate's, and density-rule, fedavg, pooled or pooled-mini.  "
    f"[default: {METHODS}, and with --positive density-rule]",
)
@click.option(
    "--seeds", type=click.IntRange(1, 100), default=3, show_default=True, help="How many, from --seed on."
)
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=A,B,…",
    help="A row for each value of a setting, as in lambda=2,3,4,5 or partners.group=5,10 or sites=3,5,7.",
)
@click.option(
    "--jobs", type=click.IntRange(1, 256), default=1, show_default=True, help="Runs to train in parallel."
)
@study_options
def compare(
    cohort: Path,
    output_directory: Path,
    methods: tuple[str, ...],
    seeds: int,
    sweep: tuple[str, ...],
    jobs: int,
    study: "StudyConfig",
    models: object,
) -> None:
    """Train several methods over several seeds, and write one table and plot.

    COHORT holds sites/<site>/…, as for simulate. Each other directory in it is a labelled test set.
    """
    from crossmix_lab.comparison import experiments, runner

    if study.models or study.kind != "train":
        raise click.UsageError("compare trains every model from scratch. Remove --init and --count-only.")
    if "method" in study.model_fields_set:
        methods = (*(methods or ["plain"]), study.method)
    default_methods = [METHODS, experiments.DENSITY_RULE] if study.positive else [METHODS]
    rows = experiments.build_experiments(study, methods or default_methods, sweep)
    table = runner.run_comparison(cohort, output_directory, rows, range(study.seed, study.seed + seeds), jobs)
    click.echo(f"{table.to_markdown()}\nThe table and plot are in {output_directory}.")
