"""Command that writes a synthetic cohort: `python -m crossmix_lab.variants reversed OUT --seed 1`."""

from pathlib import Path

import click

from crossmix_lab.synthetic.variants import VARIANTS, write_variant


@click.command(help="Write a synthetic cohort.")
@click.argument("variant", type=click.Choice(VARIANTS))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--seed", type=click.IntRange(0), default=1, show_default=True)
def main(variant: str, out: Path, seed: int) -> None:
    try:
        write_variant(variant, out, seed)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
