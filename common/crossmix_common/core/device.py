"""Where a network runs, and in which precision."""

import os
import shutil
from dataclasses import dataclass

import torch
from numpy.typing import NDArray

from crossmix_common.core.errors import CrossmixError


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    bfloat16: bool
    can_compile: bool = False

    @classmethod
    def select_device(cls, requested: str | None = None) -> "Device":
        """Return CUDA if it is available, unless `requested` or CROSSMIX_DEVICE is `cpu` or `cuda`."""
        requested = (requested or os.environ.get("CROSSMIX_DEVICE") or "auto").lower()
        if requested not in ("auto", "cpu", "cuda"):
            raise CrossmixError(
                f"There is no device '{requested}'. Set CROSSMIX_DEVICE to auto, cpu or cuda."
            )
        if requested != "cpu" and torch.cuda.is_available():
            torch.backends.cudnn.benchmark = True
            # Triton, which torch.compile uses, needs a recent GPU and builds its launcher with a C compiler.
            bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return cls(
                torch.device("cuda"), bfloat16, can_compile=bfloat16 and shutil.which("gcc") is not None
            )
        if requested == "cuda":
            raise CrossmixError("No GPU is visible. Check `nvidia-smi`, or set CROSSMIX_DEVICE=cpu.")
        # Without these instructions bfloat16 is emulated, and slower than float32.
        return cls(torch.device("cpu"), torch.cpu._is_avx512_bf16_supported())

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    def verify_convolution(self) -> None:
        """Run one 3D convolution and its gradient: a GPU can be visible and lack kernels in this torch build.

        Raises:
            CrossmixError: The convolution fails or gives a wrong result.
        """
        try:
            volume = torch.ones(1, 8, 4, 4, 4, device=self.torch_device)
            weight = torch.ones(8, 8, 2, 2, 2, device=self.torch_device, requires_grad=True)
            with self.create_autocast():
                output = torch.conv3d(volume, weight)
            (gradient,) = torch.autograd.grad(output.sum(), weight)
            if (output != weight[0].numel()).any() or (gradient != output[0, 0].numel()).any():
                raise RuntimeError("wrong result")
        except RuntimeError as error:
            raise CrossmixError(
                f"A convolution failed on {self.torch_device} with torch {torch.__version__} "
                f"({str(error).partition(chr(10))[0]}). Install a torch build that supports this GPU and its "
                "driver, or set CROSSMIX_DEVICE=cpu."
            ) from None

    def create_autocast(self) -> torch.autocast:
        return torch.autocast(self.torch_device.type, torch.bfloat16, enabled=self.bfloat16)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.torch_device) if self.is_cuda else "CPU"
        return f"{name}, {'bfloat16' if self.bfloat16 else 'float32'}"


def to_device(array: NDArray, torch_device: torch.device) -> torch.Tensor:  # type: ignore[type-arg]
    """Copy to the device without waiting for the work already queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(torch_device, non_blocking=True) if torch_device.type == "cuda" else tensor
