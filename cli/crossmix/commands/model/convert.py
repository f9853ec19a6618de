"""`crossmix convert`."""

from pathlib import Path

import click

from crossmix.commands.options import FILE_TO_WRITE, PATH_TO_READ


@click.command()
@click.argument("scan", type=PATH_TO_READ)
@click.argument("output_path", metavar="OUT", type=FILE_TO_WRITE)
@click.option(
    "--mask",
    "mask_path",
    metavar="MASK",
    type=FILE_TO_WRITE,
    help="Also write the lung mask to this NIfTI file, on the same voxels as OUT.",
)
def convert(scan: Path, output_path: Path, mask_path: Path | None) -> None:
    """Write a scan as NIfTI, in HU, as crossmix reads it.

    SCAN is a directory or ZIP file with one DICOM study, or a DICOM, NIfTI, NRRD or MetaImage file.
    OUT ends in .nii.gz or .nii.
    """
    from crossmix_client.data import convert
    from crossmix_client.data.formatting import escape_unprintable
    from crossmix_client.data.series_selection import describe_choice

    found, volume = convert.convert_scan(scan, output_path, mask_path)
    for rejection in found.refused:
        click.echo(escape_unprintable(f"Left out {rejection.name}: {rejection.message}"), err=True)
    if choice := describe_choice(found.scans[0]):
        click.echo(escape_unprintable(f"The study has several series: {choice}"))
    size = " × ".join(map(str, volume.hu.shape[::-1]))
    spacing = " × ".join(f"{step:.3g}" for step in volume.spacing_mm[::-1])
    click.echo(f"Wrote {click.format_filename(output_path)}: {size} voxels of {spacing} mm.")
    if mask_path:
        click.echo(f"Wrote the lung mask to {click.format_filename(mask_path)}.")
