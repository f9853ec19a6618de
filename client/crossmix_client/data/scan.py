"""A scan that was found on disk: its files, and what their headers say."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from crossmix_client.data.directories import ScanPart, compute_fingerprint
from crossmix_client.data.io.dicom.series import Series
from crossmix_client.data.volume import MaskFiles

PLACEHOLDER_IDS = {
    *("", "0", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "n/a", "removed")
}
"""PatientIDs that anonymizers give to every patient."""


@dataclass(frozen=True)
class Scan:
    name: str
    """Its path under the directory that was searched, and its series too if the path alone is ambiguous."""

    root: Path
    parts: tuple[ScanPart, ...]
    series: Series | None
    """None for a NIfTI, NRRD or MetaImage file."""

    passed_over: tuple[tuple["Scan", str], ...] = ()
    """The other series of its study, each with the reason why it was not selected."""

    mask_files: MaskFiles | None = None
    aliases: tuple[str, ...] = ()
    """Paths under `root` that are links to it or to a directory above it, and its paths through them."""

    @property
    def patient_id(self) -> str:
        """The DICOM PatientID, or "" if there is none or it is a placeholder."""
        patient_id = self.series.patient_id if self.series else ""
        return "" if patient_id.lower() in PLACEHOLDER_IDS else patient_id

    @property
    def patient(self) -> str:
        """The PatientID. Without one, each study or volume file counts as a separate patient."""
        return self.patient_id or (self.series.study_uid if self.series else "") or self.name

    @property
    def study(self) -> list["Scan"]:
        return [self, *(other for other, _ in self.passed_over)]

    @property
    def scanner(self) -> str:
        return self.series.scanner if self.series else "unknown"

    @property
    def files(self) -> list[Path]:
        """Open them with `open_file`, since they may lie in an archive."""
        return [self.root / part.directory / name for part in self.parts for name in part.names]

    @property
    def relative_path(self) -> str:
        """The path under `root` of its only file, or of the directory that holds all its files."""
        directories = [part.directory for part in self.parts]
        if len(directories) == 1 and len(names := self.parts[0].names) == 1:
            return posixpath.join(directories[0], names[0])
        if len({part.series for part in self.parts}) == 1:  # each directory holds a whole copy
            return min(directories, key=len)
        return posixpath.commonpath(directories)

    @property
    def fingerprint(self) -> str:
        """Changes whenever its files do."""
        fields: list[object] = [[part.fingerprint for part in self.parts], self.series and self.series[:3]]
        if self.mask_files:
            fields.append([[path.name for path in self.mask_files.paths], self.mask_files.versions])
        return compute_fingerprint(fields)
