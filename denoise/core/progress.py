"""The completed fraction of several weighted tasks."""

import threading
from collections.abc import Callable, Sequence


class FractionTracker:
    """Calls `on_progress` with the completed fraction of all tasks. Any thread may advance it."""

    def __init__(
        self, weights: Sequence[float], on_progress: Callable[[float], object] | None
    ) -> None:
        self._weights, self._on_progress = weights, on_progress
        self._total_weight, self._completed_weight = sum(weights), 0.0
        self._remaining = dict.fromkeys(range(len(weights)), 1.0)  # fraction, by unfinished task
        self._lock = threading.Lock()

    def advance(self, task_index: int, fraction: float) -> None:
        """Add `fraction` of a task to the completed work; 1 finishes the task."""
        with self._lock:
            if self._on_progress is None or task_index not in self._remaining:
                return
            remaining = self._remaining.pop(task_index)
            if fraction < remaining:
                self._remaining[task_index] = remaining - fraction
            self._completed_weight += min(fraction, remaining) * self._weights[task_index]
            completed = min(self._completed_weight / self._total_weight, 1.0)
            self._on_progress(completed if self._remaining else 1.0)
