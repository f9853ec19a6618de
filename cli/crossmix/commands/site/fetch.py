"""`crossmix site fetch`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossmix.commands.options import DIRECTORY_TO_WRITE, FILE_TO_READ, site_home
from crossmix_common.core.errors import CrossmixError

if TYPE_CHECKING:
    from crossmix_client.data.pacs.client import PacsClient


@click.command()
@click.argument("url")
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY_TO_WRITE,
    required=True,
    help="The data directory to fill.",
)
@click.option(
    "--list", "table", type=FILE_TO_READ, help="The studies to fetch.  [default: the labels.csv in --out]"
)
@click.option("--ca-file", type=FILE_TO_READ, help="DICOMweb: the certificate of a private authority.")
@click.option(
    "--proxy",
    metavar="URL",
    envvar="CROSSMIX_PACS_PROXY",
    show_envvar=True,
    help="DICOMweb: an HTTP proxy, for a cloud PACS. HTTPS_PROXY is ignored.",
)
@click.option("--ae-title", default="CROSSMIX", show_default=True, help="DIMSE: this machine's AE title.")
@click.option(
    "--move-to",
    "move_address",
    metavar="HOST:PORT",
    help="DIMSE: retrieve with C-MOVE, and listen for the images on this local address.  [default: C-GET]",
)
@site_home
def fetch(
    url: str,
    output_directory: Path,
    table: Path | None,
    ca_file: Path | None,
    proxy: str | None,
    ae_title: str,
    move_address: str | None,
    home: Path,
) -> None:
    """Download listed CT studies from a PACS.

    URL is the DICOMweb root, or dicom://AE_TITLE@HOST:PORT for DIMSE. The list is a CSV file or spreadsheet
    with a column headed accession, study_uid, series_uid or patient. Run the command again to resume.

    For DICOMweb, set CROSSMIX_PACS_USER and CROSSMIX_PACS_PASSWORD, or CROSSMIX_PACS_TOKEN.
    """
    from crossmix_client.data.formatting import escape_unprintable, format_count
    from crossmix_client.data.labels.table import find_table, read_table
    from crossmix_client.data.pacs.download import download_studies
    from crossmix_client.privacy.erasure import load_erasures

    if not (table := table or (find_table(output_directory) if output_directory.is_dir() else None)):
        raise CrossmixError(
            f"There is no list of studies. Put a labels.csv in {output_directory}, or give --list."
        )
    rows = read_table(table, labelled=False)
    erasures = load_erasures(home)
    with closing(_create_client(url, ca_file, proxy, ae_title, move_address)) as pacs:
        summary = download_studies(pacs, rows, output_directory, erasures.contains_name)
    click.echo(
        f"Studies complete in {output_directory}: {len(summary.study_uids):,}. Fetched "
        f"{format_count(len(summary.new_files), 'file')}; {summary.existing_file_count:,} were there already."
    )
    if summary.erased_row_count:
        click.echo(f"Skipped {format_count(summary.erased_row_count, 'row')} of erased patients.")
    for problem in summary.problems:
        click.echo(escape_unprintable(problem), err=True)
    if summary.problems:
        raise CrossmixError(f"{format_count(len(summary.problems), 'row')} failed. Run this again to resume.")


def _create_client(
    url: str, ca_file: Path | None, proxy: str | None, ae_title: str, move_address: str | None
) -> "PacsClient":
    if url.lower().startswith("dicom://"):
        from crossmix_client.data.pacs.dimse import DimseClient

        if ca_file or proxy:
            raise CrossmixError("--ca-file and --proxy apply only to DICOMweb. Omit them for a dicom:// URL.")
        return DimseClient(url, ae_title=ae_title, move_address=move_address)

    from crossmix_client.data.pacs.dicomweb import DicomWebClient

    if move_address:
        raise CrossmixError("--move-to applies only to DIMSE. Omit it, or give dicom://AE_TITLE@HOST:PORT.")
    return DicomWebClient(url, ca_file=ca_file, proxy=proxy)
