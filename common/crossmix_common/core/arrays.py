"""The array type that statistics, styles and scores share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
