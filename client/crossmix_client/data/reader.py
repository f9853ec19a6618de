"""Reading a scan of any format."""

from dataclasses import replace

from crossmix_client.data.io.dicom.stacking import read_series
from crossmix_client.data.io.nifti import SUFFIXES as NIFTI_SUFFIXES
from crossmix_client.data.io.nifti import read_nifti
from crossmix_client.data.io.raw_volumes import read_raw_volume
from crossmix_client.data.scan import Scan
from crossmix_client.data.slice_checks import check_slices
from crossmix_client.data.volume import ScanRejectedError, Volume
from crossmix_common.core.rejections import RejectionReason


def read_volume(scan: Scan) -> Volume:
    """Return the scan in HU at its own resolution, or raise `ScanRejectedError`."""
    if scan.series and scan.series.defect:
        raise ScanRejectedError(RejectionReason.GEOMETRY, scan.series.defect)
    try:
        if scan.series and scan.series.geometry:
            volume = read_series(scan.files, scan.series.geometry)
        elif scan.files[0].name.lower().endswith(NIFTI_SUFFIXES):
            volume = read_nifti(scan.files[0])
        else:
            volume = read_raw_volume(scan.files[0])
        check_slices(volume.hu)
        return replace(volume, mask_files=scan.mask_files)
    except (ScanRejectedError, MemoryError):
        raise
    except Exception as error:  # parsers and codecs raise many types, and one scan must not stop the others
        raise ScanRejectedError(
            RejectionReason.UNREADABLE,
            f"It is damaged, truncated or unreadable ({error}). Copy or export it again.",
        ) from error
