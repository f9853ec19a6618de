"""`crossmix site check`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from crossmix.commands.options import site_home
from crossmix_common.core.errors import CrossmixError

FORMAT_VERSION = 1


@click.command()
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    envvar="CROSSMIX_DATA",
    show_envvar=True,
    help="The directory of scans. It is only read. Leave it out to check only the connection.",
)
@click.option("--dataset", help="A name in the data directory's datasets.toml.")
@site_home
@click.option(
    "--preset",
    type=click.Choice(["cpu", "gpu", "paper"], case_sensitive=False),
    default="cpu",
    show_default=True,
    help="The study's preset. Scans prepared for it now are ready when the study starts.",
)
@click.option("--no-lung-mask", is_flag=True, help="Prepare whole scans, for a study that is not of lungs.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(
    data: Path | None, dataset: str | None, home: Path, preset: str, no_lung_mask: bool, as_json: bool
) -> None:
    """List the scans that would be used, and every problem.

    The report stays at the site. The exit code is 1 if the site could not take part in a study.
    """
    from crossmix_client.data.catalog import find_dataset_directory
    from crossmix_client.data.inventory import take_inventory
    from crossmix_client.privacy.erasure import open_without_erased
    from crossmix_client.privacy.minimums import list_site_refusals
    from crossmix_client.state.directory import SiteStateDirectory
    from crossmix_common.config.study import StudyConfig

    site = SiteStateDirectory(home)
    if data is None and not site.joined:
        raise CrossmixError("There is nothing to check. Give --data, or run `crossmix site join` first.")
    report: dict[str, Any] = {"format_version": FORMAT_VERSION}
    lines: list[str] = []
    errors = []
    if data is not None:
        study = StudyConfig.from_preset(
            preset=preset, preparation={"lung_mask": not no_lung_mask}, cohort={"dataset": dataset}
        )
        try:
            directory = find_dataset_directory(data, study.cohort.dataset)
            inventory, _ = open_without_erased(
                site,
                lambda erased: take_inventory(directory, site.cache, study.preparation, forgotten=erased),
            )
            refusals = list_site_refusals(site.path, inventory, study.holdout)
        except (CrossmixError, OSError) as error:
            errors.append(str(error))
        else:
            report |= inventory.model_dump(mode="json") | {"policy_refusals": refusals}
            lines += inventory.format_lines()
            lines += [f"The policy would refuse: {refusal}" for refusal in refusals]
            if not inventory.scans:
                errors.append(f"{data} holds no usable scan. It needs CT as DICOM or NIfTI, with classes.")
    try:
        report["device"] = "not checked until the data is usable" if errors else _check_device()
        lines.append(f"Device: {report['device']}")
    except CrossmixError as error:
        errors.append(str(error))
    if site.joined:
        from crossmix_client.transport.diagnostics import diagnose_connection

        checks = diagnose_connection(site)
        report["connection"] = [asdict(each) for each in checks]
        lines += [
            "Connection:",
            *(f"  {each.name}: {each.message if each.ok else 'failed'}" for each in checks),
        ]
        errors += [each.message for each in checks if not each.ok]
    else:
        lines.append("Connection: no coordinator has been joined yet")
    report |= {"ok": not errors, "errors": errors}
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))
    if errors:
        raise CrossmixError("\n".join(errors))


def _check_device() -> str:
    from crossmix_common.core.device import Device  # importing torch takes seconds and 250 MB

    (device := Device.select_device()).verify_convolution()
    return str(device)
