"""Batches of files: discovery, progress display, interruption and scheduling."""

import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from denoise.batch.process import process_job


@pytest.fixture
def night_directory(images):
    for seed, name in enumerate(["a.png", "b.tif", "deep/a.png"]):
        images.save_noisy(f"night/{name}", seed)
    Path("night/notes.txt").write_text("clouds at two")
    Path("night/.a.png").write_text("a hidden file")


def get_output_paths(records):
    return [record["output"] for record in records]


def test_directory_search_preserves_tree(run_json, night_directory):
    assert get_output_paths(run_json("night -o flat")) == [
        "flat/a_denoised.png",
        "flat/b_denoised.tif",
    ]
    output_paths = get_output_paths(run_json("night -o out --recursive"))
    assert output_paths == ["out/a_denoised.png", "out/b_denoised.tif", "out/deep/a_denoised.png"]
    assert all(Path(output).is_file() for output in output_paths)


def test_batch_output_equals_single_file_output(run_cli, images, night_directory):
    run_cli("night -o out --threads 3")
    run_cli("night/b.tif -o alone.tif --threads 1")
    assert_array_equal(images.load("out/b_denoised.tif"), images.load("alone.tif"))


def test_corrupt_file_is_reported_and_batch_continues(run_cli, run_json, night_directory):
    Path("night/a0.png").write_bytes(Path("night/a.png").read_bytes()[:200])
    records = run_json("night -o out", status=1)
    assert [record["status"] for record in records] == ["done", "failed", "done"]
    assert records[0].keys() == records[1].keys()
    quiet_result = run_cli("night -o out -f --quiet")
    assert (quiet_result.status, quiet_result.out, quiet_result.err.count("\n")) == (1, "", 1)
    assert "night/a0.png" in quiet_result.err


def test_output_conflict_is_rejected_before_writing(run_cli, snapshot_files, night_directory):
    before = snapshot_files()
    result = run_cli("night/b.tif night/a.png night/deep/a.png -o out -f")
    assert result.status == 2
    assert "night/a.png and night/deep/a.png" in result.err
    assert snapshot_files() == before


def test_duplicate_input_is_processed_once(run_json, night_directory):
    assert len(run_json("night/a.png night/../night/a.png night")) == 2


@pytest.mark.parametrize(
    "arguments", ["night -r", "night -r -o night/out --residual night/gone --plot night/plots"]
)
def test_directory_search_excludes_earlier_outputs(run_json, night_directory, arguments):
    assert get_output_paths(run_json(arguments)) == get_output_paths(run_json(f"{arguments} -f"))


def test_earlier_output_in_arguments_is_ignored(run_json, night_directory):
    run_json("night/a.png")
    assert get_output_paths(run_json("night/a.png night/a_denoised.png -f")) == [
        "night/a_denoised.png"
    ]


def test_input_named_like_an_output_is_not_replaced(run_cli, images, snapshot_files):
    images.save_noisy("a.png")
    images.save_clean("a_denoised.png")
    before = snapshot_files()
    assert run_cli("a.png a_denoised.png -f").status == 2
    assert snapshot_files() == before


def test_skip_existing_runs_only_incomplete_jobs(run_json, snapshot_files, night_directory):
    run_json("night -o out --residual out")
    complete_snapshot = snapshot_files()
    Path("out/b_denoised.tif").unlink()  # killed after the residual, before the output
    records = run_json("night -o out --residual out --skip-existing")
    assert [record["status"] for record in records] == ["skipped", "done"]
    assert snapshot_files() == complete_snapshot


def test_references_match_by_name_then_by_stem(run_json, images, night_directory):
    images.save_clean("clean/a.png")
    images.save_clean("clean/b.png")
    first, second, unmatched = run_json("night -r -o out --reference clean", status=1)
    assert min(first["psnr"], second["psnr"]) > 33
    assert "reference" in unmatched["error"]


def test_report_can_be_written_to_new_output_directory(run_cli, night_directory):
    assert run_cli("night -o out --csv out/table.csv").status == 0
    assert len(Path("out/table.csv").read_text().splitlines()) == 3


def test_terminal_shows_progress_bar_with_remaining_time(program_argv, night_directory):
    pty = pytest.importorskip("pty")
    master_fd, slave_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    arguments = [*program_argv, "night", "--json"]
    child = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=slave_fd, env=environment)
    terminal_output = os.read(master_fd, 1 << 16)
    os.close(master_fd)
    os.close(slave_fd)
    assert b"of 2 files" in terminal_output
    assert b"left" in terminal_output
    assert child.stdout.count(b"\n") == 2
    assert b"\x1b" not in child.stdout


def test_progress_bar_is_hidden_without_terminal(run_cli, night_directory):
    assert run_cli("night").err == "denoise: 2 done\n"


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_batch_leaves_only_complete_files_and_resumes(
    program_argv, run_json, images, stop_signal
):
    for seed in range(40):
        images.save_noisy(f"in/{seed:02}.png", seed, (128, 128))
    arguments = ["in", "-o", "out", "--sigma", "10", "--no-estimate"]
    with subprocess.Popen(
        [*program_argv, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        child.stdout.readline()
        child.send_signal(stop_signal)
        _, stderr = child.communicate()
    assert child.returncode == -stop_signal
    assert b"Traceback" not in stderr
    output_files = list(Path("out").iterdir())
    assert all(images.load(path).shape == (128, 128) for path in output_files)
    statuses = [record["status"] for record in run_json([*arguments, "--skip-existing"])]
    assert 0 < statuses.count("skipped") == len(output_files) < 40


def test_available_memory_limits_concurrent_jobs(run_cli, images, monkeypatch):
    for seed in range(4):
        images.save_noisy(f"in/{seed}.png", seed)
    active_jobs, active_counts = [], []

    def count_active_jobs(job, *arguments):
        active_jobs.append(job)
        report = process_job(job, *arguments)
        active_counts.append(len(active_jobs))
        active_jobs.remove(job)
        return report

    monkeypatch.setattr("denoise.batch.local.process_job", count_active_jobs)
    monkeypatch.setattr("denoise.batch.local.get_available_memory", lambda: 1000)
    assert run_cli("in --threads 4").status == 0
    assert active_counts == [1, 1, 1, 1]


def test_idle_threads_share_work_of_last_file(run_cli, images, monkeypatch):
    for seed in range(4):
        images.save_noisy(f"in/{seed}.png", seed)
    thread_ids, second_thread_joined = set(), threading.Event()

    def wait_for_second_thread(_):
        thread_ids.add(threading.get_ident())
        return (
            second_thread_joined.set() if len(thread_ids) == 2 else second_thread_joined.wait(0.05)
        )

    def process_with_parallel_map(job, request, thread_pool, *arguments):
        if job.source.name == "3.png":
            thread_pool.map(wait_for_second_thread, range(600))
        return process_job(job, request, thread_pool, *arguments)

    monkeypatch.setattr("denoise.batch.local.process_job", process_with_parallel_map)
    assert run_cli("in --threads 2").status == 0
    assert second_thread_joined.is_set()
