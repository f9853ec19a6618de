"""Reading a path that should be one scan."""

from pathlib import Path

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.reader import read_volume
from crossmix_client.data.volume import Volume
from crossmix_common.core.errors import CrossmixError


def read_single_scan(path: Path) -> Volume:
    found = find_scans(path)
    if len(found.scans) != 1:
        causes = "".join(f" {rejection.message}" for rejection in found.refused[:1])
        raise CrossmixError(
            f"{path} holds {len(found.scans)} scans.{causes} Give one NIfTI file or DICOM series."
        )
    return read_volume(found.scans[0])
