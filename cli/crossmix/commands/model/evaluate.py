"""`crossmix evaluate`."""

from pathlib import Path

import click

from crossmix.commands.model.predict import score_unsuitable_option, warn_if_unchecked
from crossmix.commands.options import DIRECTORY_TO_READ, FILE_TO_WRITE, model_argument
from crossmix.startup import pause_garbage_collection
from crossmix_common.core.errors import CrossmixError

RUN_FILES = ("model.json", "report.json", "run.json", "status.json")


@click.command()
@model_argument
@click.argument("data", type=DIRECTORY_TO_READ)
@click.option(
    "--out",
    "output_path",
    type=FILE_TO_WRITE,
    help="Also write all scores as JSON.",
)
@score_unsuitable_option
def evaluate(model: Path, data: Path, output_path: Path | None, score_unsuitable: bool) -> None:
    """Score MODEL, which is RUN/model, on labelled scans.

    DATA holds a directory for each class, or scans and a labels.csv.
    """
    if (
        output_path
        and output_path.exists()
        and (output_path.suffix.lower() != ".json" or output_path.name in RUN_FILES)
    ):
        raise CrossmixError(
            f"Scores would overwrite {output_path}. Give --out another name, such as scores.json."
        )

    with pause_garbage_collection():
        from crossmix_client.data.formatting import escape_unprintable, format_count
        from crossmix_client.inference.evaluate import evaluate_model
        from crossmix_common.core.files import write_atomically
        from crossmix_common.models.artifact import Model

    loaded_model = Model.load(model)
    warn_if_unchecked(loaded_model)
    result = evaluate_model(loaded_model, data, score_unsuitable=score_unsuitable)
    for line in (*(f"Skipped {scan}: {reason}" for scan, reason in result.skipped.items()), *result.warnings):
        click.echo(escape_unprintable(line), err=True)
    scores, positive = result.scores, result.classes.positive
    comparison = f"{positive} against the rest" if positive else "means over the classes"
    click.echo(
        f"{format_count(scores.patients, 'patient')}, {format_count(result.scans, 'scan')}; "
        f"{comparison if scores.auc else 'one class, so recall only'}, with 95% intervals:"
    )
    click.echo("\n".join(scores.format_lines()))
    if scores.auc:
        click.echo("If each class comes from its own scanners, these scores are confounded.")
    if output_path:
        write_atomically(output_path, result.model_dump_json(indent=2).encode())
