"""Adverse environments: closed streams, signals, corrupt caches and resource limits."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from denoise import io
from denoise.io import scratch
from denoise.kernels import resources

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def run_in_shell(program_argv, arguments):
    command = ["sh", "-c", f'"$@" {arguments}', "sh", *program_argv]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("redirections", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_unused_stream_does_not_fail_run(program_argv, images, redirections):
    images.save_noisy("a.png")
    result = run_in_shell(program_argv, f"a.png --sigma 10 {redirections}")
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)
    assert images.load("a_denoised.png").shape == (64, 80)


@pytest.mark.parametrize("arguments", ["a.png -o - >&-", "a.png --json >&-", "- -o b.png <&-"])
def test_closed_required_stream_gives_one_line_error(program_argv, images, arguments):
    images.save_noisy("a.png")
    result = run_in_shell(program_argv, f"--sigma 10 {arguments}")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "Bad file descriptor" in result.stderr


def test_batch_continues_after_broken_stdout_pipe(program_argv, images):
    images.save_noisy("a.png"), images.save_noisy("b.png")
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = subprocess.run(
        [*program_argv, "a.png", "b.png", "--sigma=10", "--threads=1"], stdout=write_fd
    )
    os.close(write_fd)
    assert result.returncode == 0
    assert len(list(Path().glob("*_denoised.png"))) == 2


@pytest.mark.parametrize("module", ["click", "numpy"])
def test_sigint_during_import_gives_one_line_error(module):
    script = f"""
import signal, sys
sys.addaudithook(lambda e, a: e == "import" and a[0] == {module!r} and signal.raise_signal(2))
from denoise_cli.main import main
main()"""
    result = subprocess.run([sys.executable, "-c", script, "a.png"], capture_output=True, text=True)
    assert result.returncode == -signal.SIGINT
    assert result.stderr == "denoise: interrupted; no partial file was left\n"


@linux_only
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGHUP"])
def test_killed_process_leaves_no_temporary_input_copy(program_argv, tmp_path, signal_name):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*program_argv, "-"], stdin=subprocess.PIPE, stdout=-1, env=environment
    ) as child:
        child.stdin.write(bytes(2**21))  # more than a pipe holds, so the copy has begun
        child.stdin.flush()
        assert any(
            str(tmp_path) in str(descriptor.readlink())
            for descriptor in Path(f"/proc/{child.pid}/fd").iterdir()
        )
        child.send_signal(signal.Signals[signal_name])
        assert child.wait() == -signal.Signals[signal_name]
    assert not list(tmp_path.iterdir())


def test_temporary_file_is_closed_and_removed_without_proc(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "DESCRIPTOR_DIRECTORY", tmp_path / "missing")
    with scratch.create_scratch_file() as path:
        assert str(path) not in [file.path for file in psutil.Process().open_files()]
        path.write_bytes(b"P5 1 1 255 x")
        io.open_file(path).close()
    assert not path.exists()


def test_corrupt_or_unwritable_cache_causes_recompilation(tmp_path):
    Path("doubling.py").write_text(
        "from denoise.kernels.jit import compile_kernel\n"
        "@compile_kernel\ndef double(x): return 2 * x\n"
    )

    def count_cache_hits(prelude=""):
        script = f"from doubling import double as d\n{prelude}\nassert d(2) == 4\n"
        script += "print(sum(d.stats.cache_hits.values()))"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert (
        count_cache_hits("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))") == 0
    )
    assert count_cache_hits() == 0
    for pattern in ("*.nbi", "*.nbc"):
        (path,) = tmp_path.rglob(pattern)
        os.truncate(path, path.stat().st_size // 2)
        assert count_cache_hits() == 0
    assert count_cache_hits() == 1


@pytest.fixture
def large_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "memberships")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "cgroup_files",
    [
        {"memberships": "0::/", "cpu.max": "250000 100000", "memory.max": "3145728"},
        {
            "memberships": "0::/job/step",
            "job/cpu.max": "300000 100000",
            "job/memory.max": "3145728",
            "job/step/cpu.max": "max 100000",
            "job/step/memory.max": "max",
        },
        {
            "memberships": "2:cpu,cpuacct:/docker/x\n1:memory:/job",
            "cpu/cpu.cfs_quota_us": "300000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/job/memory.limit_in_bytes": "3145728",
        },
    ],
)
def test_cgroup_limits_are_respected(large_machine, cgroup_files):
    for name, text in cgroup_files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert (resources.get_available_cores(), resources.get_total_memory()) == (3, 3 * 2**20)
    assert resources.get_available_memory() == 0


def test_slurm_limits_are_respected(large_machine, monkeypatch):
    assert resources.get_available_cores() == 64
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "2")
    assert (resources.get_available_cores(), resources.get_total_memory()) == (3, 6 * 2**20)
