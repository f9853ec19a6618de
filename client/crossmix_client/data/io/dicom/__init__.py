"""DICOM: from files to slices, series and volumes."""
