"""Reading and writing NIfTI."""

import gzip
from pathlib import Path
from typing import IO, Any

import imagecodecs
import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy

from crossmix_client.data.io.archives import open_file
from crossmix_client.data.volume import Affine, ScanRejectedError, Volume, build_volume, check_volume_shape
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.core.rejections import RejectionReason

SUFFIXES = (".nii", ".nii.gz")
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
MAX_HEADER_BYTES = 1 << 26
MIN_AXIS_COSINE = 0.8
"""Between an axis of the qform and of the sform. A qform cannot hold gantry tilt, of up to 30 degrees."""

MAX_SPACING_RATIO = 1.2
_GZIP_MAGIC = b"\x1f\x8b"


def read_nifti(path: Path) -> Volume:
    with open_file(path) as file:
        stream = _decompress_file(file)
        header = _read_header(stream)
        shape = check_volume_shape(header.get_data_shape())
        if header.get_data_dtype().kind not in "iuf":
            raise ScanRejectedError(
                RejectionReason.NOT_HU, "It holds colours or complex numbers. Export the original CT."
            )
        voxels = ArrayProxy(stream, header, mmap=False)
        volume = build_volume(
            shape, _get_affine(header), lambda slices: voxels[:, :, slices].T.reshape(-1, *shape[1:])
        )
        stream.read(1)  # gzip compares its checksum only at the end
    return volume


def check_nifti_header(path: Path) -> None:
    """Raise `ScanRejectedError` if the header's extensions are too large to be loaded."""
    with open_file(path) as file:
        _read_header(_decompress_file(file))


def _decompress_file(file: IO[bytes]) -> Any:
    is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    file.seek(0)
    return gzip.GzipFile(fileobj=file) if is_compressed else file


def _read_header(stream: IO[bytes]) -> nib.Nifti1Header:
    """Read the fixed part only. The extensions are skipped, whatever size they declare."""
    block = stream.read(nib.Nifti2Header.sizeof_hdr)
    header_class = nib.Nifti2Header if nib.Nifti2Header.may_contain_header(block) else nib.Nifti1Header
    header = header_class(block[: header_class.sizeof_hdr])
    if (offset := header.get_data_offset()) > MAX_HEADER_BYTES:
        raise ScanRejectedError(
            RejectionReason.TOO_LARGE,
            f"Its header extensions take {offset / 2**20:,.0f} MiB, and the limit is 64 MiB. "
            "Save it without them.",
        )
    header.set_data_offset(max(offset, header.single_vox_offset))
    return header


def _get_affine(header: nib.Nifti1Header) -> Affine:
    if not (header["sform_code"] or header["qform_code"]):
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            "It does not say which way the patient lies (no sform or qform). Convert it again from DICOM.",
        )
    affine = np.array(header.get_best_affine())
    if header["sform_code"] and (problem := _compare_with_sform(header, affine)):
        raise ScanRejectedError(
            RejectionReason.GEOMETRY, f"{problem}, so one of them is wrong. Convert it again from DICOM."
        )
    affine[:3] *= MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    return affine


def _compare_with_sform(header: nib.Nifti1Header, sform: Affine) -> str | None:
    """Describe how the qform or the voxel size contradicts the sform. Origins may differ."""
    spacing, pixdim = np.linalg.norm(sform[:3, :3], axis=0), np.array(header.get_zooms()[:3])
    if not spacing.min() > 0:
        return None  # `check_affine` rejects it
    if header["qform_code"]:
        qform = header.get_qform()
        if ((qform[:3, :3] * sform[:3, :3]).sum(axis=0) / (spacing * pixdim)).min() < MIN_AXIS_COSINE:
            codes = ["".join(map(str, nib.aff2axcodes(affine))) for affine in (qform, sform)]
            return f"Its qform and sform disagree on its orientation ({codes[0]} and {codes[1]})"
    elif (pixdim == 1).all():  # never set
        return None
    if np.maximum(spacing / pixdim, pixdim / spacing).max() > MAX_SPACING_RATIO:
        sizes = [" × ".join(f"{step:.3g}" for step in steps) for steps in (pixdim, spacing)]
        name = "qform" if header["qform_code"] else "pixdim"
        return f"Its {name} and sform disagree on its voxel size ({sizes[0]} and {sizes[1]})"
    return None


def check_nifti_name(path: Path) -> None:
    if not path.name.lower().endswith(SUFFIXES):
        raise CrossmixError(f"{path} is not a NIfTI name. End it with .nii.gz or .nii.")


def write_nifti(volume: Volume, path: Path) -> None:
    check_nifti_name(path)
    image = nib.Nifti1Image(volume.hu.T, volume.affine)
    image.header.set_xyzt_units("mm")
    image.set_sform(volume.affine, "scanner")
    directions = volume.affine[:3, :3] / volume.spacing_mm[::-1]
    if np.allclose(directions.T @ directions, np.eye(3), atol=1e-4):  # a qform cannot hold gantry tilt
        image.set_qform(volume.affine, "scanner")
    content = image.to_bytes()
    if path.suffix.lower() == ".gz":
        content = bytes(imagecodecs.gzip_encode(content, level=1))  # libdeflate, several times zlib's speed
    write_atomically(path, content)
