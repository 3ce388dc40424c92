"""The forms in which files and containers state the error of each sample."""

from enum import Enum

import numpy as np
from numpy.typing import NDArray


class ErrorForm(Enum):
    """The value is the power of the standard deviation that is stored."""

    STD = 1
    VARIANCE = 2
    INVERSE_VARIANCE = -2

    def to_std(self, values: NDArray) -> NDArray[np.float64]:
        """Return standard deviations, which are NaN where `values` are not positive and finite."""
        is_valid = (values > 0) & (values < np.inf)
        return np.where(is_valid, values.astype(np.float64), np.nan) ** (1 / self.value)

    def update_errors(self, values: NDArray, stds: NDArray) -> NDArray[np.float64]:
        """Return `stds` in this form, or the input's `values` where those are not positive."""
        return np.where(
            stds > 0, np.where(stds > 0, stds.astype(np.float64), 1) ** self.value, values
        )


# By the name of astropy's class, which `CCDData.write` stores in a UTYPE card.
ASTROPY_ERROR_FORMS = {
    "StdDevUncertainty": ErrorForm.STD,
    "VarianceUncertainty": ErrorForm.VARIANCE,
    "InverseVariance": ErrorForm.INVERSE_VARIANCE,
}
