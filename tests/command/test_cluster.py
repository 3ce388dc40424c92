"""A real Dask scheduler and two workers, which these tests start on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

from denoise.pipeline import partition

distributed = pytest.importorskip("distributed")
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster_directory = tmp_path_factory.mktemp("cluster")
    scheduler_file = cluster_directory / "scheduler.json"
    common_arguments = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    with ExitStack() as exit_stack:

        def start_dask_process(*arguments):
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "dask",
                    *arguments,
                    *common_arguments,
                    "--scheduler-file",
                    scheduler_file,
                ],
                cwd=cluster_directory,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"DASK_TEMPORARY_DIRECTORY": str(cluster_directory)},
            )
            exit_stack.callback(process.wait)
            exit_stack.callback(process.kill)
            return process

        start_dask_process("scheduler", "--port", "0")
        workers = [start_dask_process("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(
            scheduler_file=str(scheduler_file), timeout=TIMEOUT_SECONDS
        ) as client:
            client.wait_for_workers(2, timeout=TIMEOUT_SECONDS)
            address = client.scheduler.address
        yield SimpleNamespace(address=address, workers=workers)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_cluster_batch_equals_local_batch(run_json, images, cluster):
    for seed in range(4):
        images.save_noisy(f"in/{seed}.png", seed)
    Path("in/broken.png").write_text("not an image")
    local_records = run_json("in -o out --residual out", status=1)
    Path("out").rename("local")
    remote_records = run_json(f"in -o out --residual out --cluster {cluster.address}", status=1)
    assert read_directory("out") == read_directory("local")
    assert [record | {"seconds": 0} for record in remote_records] == [
        record | {"seconds": 0} for record in local_records
    ]


def test_cluster_stack_equals_local_stack(run_json, cluster, photograph, monkeypatch):
    monkeypatch.setattr(partition, "MAX_JOINT_TILE_SAMPLES", 8 * 80**2)
    frames = np.array([photograph[offset : offset + 128, :128] for offset in range(8)])
    tifffile.imwrite("a.tif", np.random.default_rng(0).normal(frames, 10).astype("f4"))
    (remote_record,) = run_json(f"a.tif -o remote.tif --cluster {cluster.address}")
    (local_record,) = run_json("a.tif -o local.tif")
    assert Path("remote.tif").read_bytes() == Path("local.tif").read_bytes()
    assert remote_record["joint_axes"] == local_record["joint_axes"] != ""


@pytest.mark.parametrize("inputs", ["a.png", "a.png b.png"])
def test_cluster_does_not_overwrite_without_force(run_json, images, cluster, inputs):
    images.save_noisy("a.png")
    images.save_noisy("b.png")
    Path("a_denoised.png").write_text("existing content")
    run_json(f"{inputs} --cluster {cluster.address}", status=1)
    assert Path("a_denoised.png").read_text() == "existing content"


def test_output_that_appears_after_submission_is_kept(run_json, images, cluster, monkeypatch):
    images.save_noisy("a.png")
    images.save_noisy("b.png")
    submit = distributed.Client.submit

    def create_output_and_submit(*arguments, **keywords):
        Path("a_denoised.png").write_text("existing content")
        return submit(*arguments, **keywords)

    monkeypatch.setattr(distributed.Client, "submit", create_output_and_submit)
    records = run_json(f"a.png b.png --cluster {cluster.address}", status=1)
    assert [record["status"] for record in records] == ["failed", "done"]
    assert Path("a_denoised.png").read_text() == "existing content"


def test_retry_replaces_only_the_output_of_an_earlier_attempt(
    run_json, images, cluster, monkeypatch
):
    images.save_noisy("a.png")
    images.save_noisy("b.png")
    submit = distributed.Client.submit

    def submit_twice(*arguments, **keywords):
        report = submit(*arguments, **keywords).result()
        if report.input.endswith("a.png"):
            Path("a_denoised.png").write_text("existing content")
        return submit(*arguments, **keywords)

    monkeypatch.setattr(distributed.Client, "submit", submit_twice)
    records = run_json(f"a.png b.png --cluster {cluster.address}", status=1)
    assert [record["status"] for record in records] == ["failed", "done"]
    assert Path("a_denoised.png").read_text() == "existing content"


def test_batch_completes_when_worker_is_killed(program_argv, run_cli, images, cluster):
    for seed in range(24):
        images.save_noisy(f"in/{seed:02}.png", seed, (128, 128))
    arguments = ["in", "-o", "out", "--json", "--cluster", cluster.address]
    with subprocess.Popen([*program_argv, *arguments], stdout=subprocess.PIPE) as child:
        first_line = child.stdout.readline()
        cluster.workers[0].kill()
        output_count_at_kill = len(list(Path("out").iterdir()))
        lines = [first_line, *child.stdout]
    assert child.returncode == 0
    assert output_count_at_kill < 24
    assert [json.loads(line)["status"] for line in lines] == ["done"] * 24
    run_cli("in -o local")
    assert read_directory("out") == read_directory("local")


def test_unresponsive_scheduler_gives_one_line_error(run_cli, images, monkeypatch):
    monkeypatch.setattr("denoise.batch.cluster.CONNECT_TIMEOUT_SECONDS", 0.3)
    images.save_noisy("a.png")
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        address = f"tcp://127.0.0.1:{silent_server.getsockname()[1]}"
        result = run_cli(f"a.png --cluster {address}")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert address in result.err
