"""Long batches use worker processes, which change no result."""

import time
from pathlib import Path

import psutil
import pytest

from denoise import denoise_files
from denoise.batch import local
from denoise.batch.worker_processes import WorkerProcesses

TIMEOUT_SECONDS = 120


@pytest.fixture
def worker_reports(monkeypatch, images):
    """Send every job of a small batch to a worker process, and collect their reports."""
    reports, try_job = [], WorkerProcesses.try_job

    def wait_for_worker(processes, job):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (report := try_job(processes, job)) and time.monotonic() < deadline:
            time.sleep(0.01)
        reports.append(report)
        return report

    for seed in range(3):
        images.save_noisy(f"in/{seed}.png", seed)
    Path("in/broken.png").write_text("not an image")
    monkeypatch.setattr(local, "_MIN_JOBS_PER_PROCESS", 2)
    monkeypatch.setattr(WorkerProcesses, "try_job", wait_for_worker)
    return reports


def test_worker_process_gives_what_a_thread_gives(worker_reports, monkeypatch):
    children = psutil.Process().children()
    records = [report.to_dict() for report in denoise_files("in", "out", threads=2)]
    assert sorted(report.status for report in worker_reports) == ["done"] * 3 + ["failed"]
    assert psutil.Process().children() == children
    expected_files = {path: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr(WorkerProcesses, "try_job", lambda *_: None)
    reports = denoise_files("in", "out", threads=1, force=True)
    for report, record in zip(reports, records, strict=True):
        assert report.to_dict() | {"seconds": 0} == record | {"seconds": 0}
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == expected_files


def test_noise_function_that_cannot_be_pickled_runs_in_threads(images, monkeypatch):
    for seed in range(2):
        images.save_noisy(f"in/{seed}.png", seed)
    monkeypatch.setattr(local, "_MIN_JOBS_PER_PROCESS", 1)
    reports = denoise_files("in", threads=2, noise=lambda values: 10 + 0 * values)
    assert [report.status for report in reports] == ["done", "done"]
