"""Writing one scan as a NIfTI file, exactly as it is read for training."""

from pathlib import Path

from crossmix_client.data.discovery import DiscoveryResult, find_scans
from crossmix_client.data.formatting import format_count
from crossmix_client.data.io.nifti import check_nifti_name, write_nifti
from crossmix_client.data.preprocessing.mask_export import write_lung_mask
from crossmix_client.data.reader import read_volume
from crossmix_client.data.volume import ScanRejectedError, Volume
from crossmix_common.core.errors import CrossmixError

MAX_LISTED_SCANS = 10


def convert_scan(
    source: Path, output_path: Path, mask_path: Path | None = None
) -> tuple[DiscoveryResult, Volume]:
    check_nifti_name(output_path)
    if output_path.resolve() == source.resolve():
        raise CrossmixError(f"{output_path} is the scan itself. Give the result another name.")
    found = find_scans(source)
    # An earlier result that was written beside the series is not a second scan.
    scans = [scan for scan in found.scans if scan.series or scan.files[0].resolve() != output_path.resolve()]
    if not scans:
        causes = "".join(
            f"\n  {rejection.name}: {rejection.message}" for rejection in found.refused[:MAX_LISTED_SCANS]
        )
        raise CrossmixError(f"{source} holds no CT scan.{causes or ' Give a DICOM series or a NIfTI file.'}")
    if len(scans) > 1:
        names = "".join(f"\n  {scan.name}" for scan in scans[:MAX_LISTED_SCANS])
        patients = format_count(len({scan.patient for scan in scans}), "patient")
        raise CrossmixError(
            f"{source} holds {len(scans)} scans of {patients}. "
            f"Give the path of one, or move each to a directory of its own:{names}"
        )
    try:
        volume = read_volume(scans[0])
        if mask_path:
            write_lung_mask(volume, mask_path, protected_paths=[output_path, *scans[0].files])
    except ScanRejectedError as rejection:
        raise CrossmixError(f"{scans[0].name} is refused. {rejection}") from None
    write_nifti(volume, output_path)
    return DiscoveryResult(scans, found.refused), volume
