"""How a scan becomes a network's input grid. A model carries these settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from crossmix_common.core.schema import FrozenModel, fold_case

AxisLength = Annotated[int, Field(ge=8, le=512)]
VoxelSize = Annotated[float, Field(ge=0.1, le=50)]


class PreprocessingConfig(FrozenModel):
    shape: tuple[AxisLength, AxisLength, AxisLength] = (32, 64, 96)
    """Voxels from feet to head, front to back, and the patient's right to left."""

    lung_mask: bool = True
    """Segment the lungs, and hide all else."""

    crop: Annotated[Literal["auto", "body", "scan"], BeforeValidator(fold_case)] = "auto"
    """The region that the grid is fitted to. `auto` is the lungs with `lung_mask`, and otherwise the scan."""

    spacing_mm: tuple[VoxelSize, VoxelSize, VoxelSize] | None = None
    """The voxel size of a grid centred on the crop. By default, the crop is stretched to fill the grid."""

    mask_version: Literal[1, 2, 3] = 3
    """Stored models keep their version. 1 and 2 are rule-based; 3 is a U-Net, or the site's own mask."""

    max_hu: Annotated[int, Field(ge=-1000, le=3071)] | None = 0
    """With `lung_mask`, denser voxels are clipped before resampling, so bone cannot blur into the lung."""

    style_units: Annotated[Literal["mm", "voxels"], BeforeValidator(fold_case)] = "mm"
    """In `voxels`, a style holds for one grid only, so each new grid spends privacy budget."""

    @property
    def cache_key(self) -> str:
        """Identifies prepared scans in a site's cache. A change of format makes sites prepare them again."""
        key = f"Preparation(shape={self.shape}, lung_mask={self.lung_mask}, mask_version={self.mask_version})"
        optional = {"max_hu": self.max_hu, "crop": self.crop, "spacing_mm": self.spacing_mm}
        return key + "".join(
            f" {name}={value}" for name, value in optional.items() if value not in (None, "auto")
        )
