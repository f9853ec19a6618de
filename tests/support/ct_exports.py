"""Writing one known patient in the forms that scanners and archives use."""

import zlib

import imagecodecs
import nibabel as nib
import numpy as np
from pydicom import dcmwrite, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.pixels.encoders import RLELosslessEncoder

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.reader import read_volume

AXIAL = (1, 0, 0, 0, 1, 0)
ROWS, COLUMNS, SPACING_MM = 12, 18, (1.5, 1.25)
JPEG_XL, ENCAPSULATED, DEFLATED_FRAMES = (f"1.2.840.10008.1.2.{n}" for n in ("4.110", "1.98", "8.1"))


def true_hu(lps_mm):
    """Different along every axis, and linear, so that interpolation is exact."""
    return -600 + np.asarray(lps_mm) @ [3.0, 7.0, 5.0]


def error_hu(volume):
    """How far any voxel is from the patient's true value at the place that the affine gives it."""
    ras_mm = nib.affines.apply_affine(volume.affine, np.moveaxis(np.indices(volume.hu.shape)[::-1], 0, -1))
    return np.abs(volume.hu - true_hu(ras_mm * [-1, -1, 1])).max()


def read_only_scan(path):
    (scan,) = find_scans(path).scans
    return read_volume(scan)


def make_series(heights_mm=range(0, 16, 2), *, orientation=AXIAL, travel=None, **attributes):
    """Datasets with a `hu` array each, which `save` encodes."""
    along_row, down_column = np.reshape(orientation, (2, 3))
    travel = np.cross(along_row, down_column) if travel is None else np.array(travel)
    rows, columns = np.indices((ROWS, COLUMNS))[..., None]
    offsets_mm = rows * SPACING_MM[0] * down_column + columns * SPACING_MM[1] * along_row
    shared = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientID": "P1",
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "ImageOrientationPatient": [round(float(cosine), 8) for cosine in orientation],
        "PixelSpacing": list(SPACING_MM),
        "SliceThickness": 5,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "PixelRepresentation": 1,
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
    }
    images = []
    for height_mm in heights_mm:
        image, corner_mm = Dataset(), np.array([-11.0, -7.0, 3.0]) + height_mm * travel
        image.update({**shared, **attributes, "SOPInstanceUID": uid.generate_uid()})
        image.ImagePositionPatient = corner_mm.round(5).tolist()
        image.hu = true_hu(corner_mm + offsets_mm)
        images.append(image)
    return images


def stored_values(image):
    values = np.rint((image.hu - image.get("RescaleIntercept", 0)) / image.get("RescaleSlope", 1))
    return (values.astype(np.int32) & (1 << image.BitsStored) - 1).astype(np.uint16)


def encode_frame(stored, syntax, image):
    signed = stored.view(np.int16) if image.PixelRepresentation and image.BitsStored == 16 else stored
    bits = image.BitsStored
    encoders = {
        uid.JPEGLosslessSV1: lambda: imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=bits),
        uid.JPEGLossless: lambda: imagecodecs.jpeg8_encode(
            stored, lossless=True, predictor=6, bitspersample=bits
        ),
        uid.JPEGLSLossless: lambda: imagecodecs.jpegls_encode(stored, out=4 * stored.nbytes),
        uid.JPEG2000Lossless: lambda: imagecodecs.jpeg2k_encode(
            signed, codecformat="j2k", bitspersample=bits
        ),
        uid.HTJ2KLossless: lambda: imagecodecs.htj2k_encode(signed, reversible=True),
        JPEG_XL: lambda: imagecodecs.jpegxl_encode(stored, lossless=True, effort=1),
        ENCAPSULATED: stored.tobytes,
        DEFLATED_FRAMES: lambda: zlib.compress(stored.tobytes(), wbits=-15),
        uid.RLELossless: lambda: RLELosslessEncoder.encode(
            stored.tobytes(),
            rows=stored.shape[0],
            columns=stored.shape[1],
            number_of_frames=1,
            samples_per_pixel=1,
            bits_allocated=16,
            bits_stored=16,
            pixel_representation=0,
            photometric_interpretation="MONOCHROME2",
        ),
    }
    return bytes(encoders[syntax]()) if syntax in encoders else None


def save(image, path, syntax=uid.ExplicitVRLittleEndian, *, frames=None, bare=False, fragments=1):
    """`bare` leaves out the preamble and the file meta information."""
    frames = [stored_values(image)] if frames is None else frames
    image.Rows, image.Columns = frames[0].shape
    image.HighBit = image.BitsStored - 1
    little = syntax != uid.ExplicitVRBigEndian
    if all(packed := [encode_frame(frame, syntax, image) for frame in frames]):
        image.add_new("PixelData", "OB", encapsulate(packed, fragments, has_bot=False))
        image["PixelData"].is_undefined_length = True
    else:
        image.add_new("PixelData", "OW", np.array(frames, "<u2" if little else ">u2").tobytes())
    image.file_meta, image.preamble = FileMetaDataset(), None if bare else bytes(128)
    if not bare:
        image.file_meta.FileMetaInformationGroupLength = 0
        image.file_meta.MediaStorageSOPClassUID = image.SOPClassUID
        image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
        image.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    implicit = syntax == uid.ImplicitVRLittleEndian
    dcmwrite(path, image, implicit_vr=implicit, little_endian=little, force_encoding=True)
    return path


def save_series(images, directory, syntax=uid.ExplicitVRLittleEndian, **options):
    """Under names that say nothing of the order."""
    return [save(image, directory / image.SOPInstanceUID[-12:], syntax, **options) for image in images]


def build_item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return [dataset]


def save_enhanced(images, path, syntax=uid.ExplicitVRLittleEndian, *, undefined_lengths=False):
    first, frames = images[0], [stored_values(image) for image in images]
    each = [
        build_item(
            PlanePositionSequence=build_item(ImagePositionPatient=image.ImagePositionPatient),
            PixelValueTransformationSequence=build_item(
                RescaleSlope=image.RescaleSlope, RescaleIntercept=image.RescaleIntercept, RescaleType="HU"
            ),
        )[0]
        for image in images
    ]
    first.SharedFunctionalGroupsSequence = build_item(
        PixelMeasuresSequence=build_item(PixelSpacing=first.PixelSpacing),
        PlaneOrientationSequence=build_item(ImageOrientationPatient=first.ImageOrientationPatient),
    )
    first.PerFrameFunctionalGroupsSequence, first.NumberOfFrames = each, len(images)
    first.SOPClassUID = uid.EnhancedCTImageStorage
    del first.ImagePositionPatient, first.ImageOrientationPatient, first.PixelSpacing
    del first.RescaleSlope, first.RescaleIntercept
    for element in first.iterall():
        if element.VR == "SQ" and undefined_lengths:
            element.is_undefined_length = True
            for inner in element.value:
                inner.is_undefined_length_sequence_item = True
    return save(first, path, syntax, frames=frames)


def save_nifti(path, seed=0):
    """A small volume that differs with the seed, for tests without the lung mask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hu = np.random.default_rng(seed).integers(-1000, 200, (10, 9, 8), dtype=np.int16)
    nib.save(nib.Nifti1Image(hu, np.diag([-2.0, -2.0, 3.0, 1.0])), path)
    return path
