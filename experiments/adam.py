"""The Adam optimiser (Kingma and Ba 2015), with decoupled weight decay."""

from collections.abc import Mapping

from numpy.typing import NDArray

WARMUP_STEP_COUNT = 200


class Adam:
    """Updates `weights` in place, at a rate that falls linearly to 0 over `step_count` steps."""

    def __init__(
        self,
        weights: dict[str, NDArray],
        step_count: int,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        self._weights, self._step_count, self._step = weights, step_count, 0
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        self._moments = {name: (0 * array, 0 * array) for name, array in weights.items()}

    def apply_gradients(self, gradients: Mapping[str, NDArray]) -> None:
        self._step = step = self._step + 1
        rate = (
            self._learning_rate * min(step / WARMUP_STEP_COUNT, 1) * (1 - step / self._step_count)
        )
        for name, gradient in gradients.items():
            first_moment, second_moment = self._moments[name]
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += max(0.01, 1 / step) * (gradient**2 - second_moment)
            self._weights[name] -= rate * (
                first_moment / (second_moment**0.5 + 1e-8)
                + self._weight_decay * self._weights[name]
            )
