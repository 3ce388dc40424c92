"""Timing and table output for all benchmarks. This module imports only the standard library."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

TIME_BUDGET_SECONDS = 3.0  # a measurement is not repeated once its runs total this long
ROUND_COUNT, MAX_REPEATED_SECONDS = 3, 15.0  # see `measure_in_rounds`


class TimedResult[Result](NamedTuple):
    result: Result
    seconds: float


def time_call[Result](
    function: Callable[[], Result], max_run_count: int = 5
) -> TimedResult[Result]:
    """Return the fastest of up to `max_run_count` runs of `function`. The caller warms it up."""
    runs: list[TimedResult[Result]] = []
    while len(runs) < max_run_count and sum(run.seconds for run in runs) < TIME_BUDGET_SECONDS:
        start_time = time.perf_counter()
        result = function()
        runs.append(TimedResult(result, time.perf_counter() - start_time))
    return min(runs, key=lambda run: run.seconds)


def time_image_set[Result](
    function: Callable[[Result], Result], images: Sequence[Result], thread_count: int
) -> TimedResult[list[Result]]:
    """Time `function` over `images`, `thread_count` at once, the peers' only parallelism."""
    with ThreadPoolExecutor(thread_count) as executor:
        return time_call(lambda: list(executor.map(function, images)), max_run_count=100)


def measure_in_rounds[Key, Result](
    measurements: Mapping[Key, Callable[[], TimedResult[Result]]],
) -> dict[Key, TimedResult[Result]]:
    """Return the fastest run of each of `measurements`, which take turns for ROUND_COUNT rounds.

    A shared machine's speed drifts, which would otherwise bias the ratio of two measurements.
    One that takes over MAX_REPEATED_SECONDS runs only once.
    """
    best_runs = {key: measure() for key, measure in measurements.items()}
    for _ in range(ROUND_COUNT - 1):
        for key, measure in measurements.items():
            if best_runs[key].seconds <= MAX_REPEATED_SECONDS:
                best_runs[key] = min(best_runs[key], measure(), key=lambda run: run.seconds)
    return best_runs


def print_table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print(f"\n{title}\n\n| {' | '.join(map(str, header))} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
