import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from denoise import denoise
from denoise.core.tiling import split_tiles
from denoise.kernels.thread_pool import PoolClosed, ThreadPool
from denoise.pipeline.plan import BlockResult, DenoisePlan


def test_nested_maps_preserve_order():
    with ThreadPool(3) as thread_pool:
        table = thread_pool.map(
            lambda row: thread_pool.map(lambda column: row * column, range(20)), range(20)
        )
    assert np.array_equal(table, np.outer(range(20), range(20)))


def test_map_runs_items_concurrently():
    barrier = threading.Barrier(3, timeout=60)
    with ThreadPool(3) as thread_pool:
        assert sorted(thread_pool.map(lambda _: barrier.wait(), range(3))) == [0, 1, 2]


def test_prefetch_overlaps_the_consumer_and_ends_with_it():
    started, closed, finished_items = threading.Event(), threading.Event(), []

    def process_item(item):
        if item:
            started.set()
            assert closed.wait(timeout=60)
        finished_items.append(item)
        return item

    with ThreadPool(2) as thread_pool:
        results = thread_pool.map_with_prefetch(process_item, range(5), closed)
        assert next(results) == 0
        assert started.wait(timeout=60)
        results.close()
        assert finished_items == [0, 1]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_prefetch_preserves_order_and_exceptions(thread_count):
    with ThreadPool(thread_count) as thread_pool:
        results = thread_pool.map_with_prefetch((6).__floordiv__, [1, 2, 0], threading.Event())
        assert [next(results), next(results)] == [6, 3]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_exception_propagates_and_closed_pool_rejects_tasks():
    with ThreadPool(2) as thread_pool, pytest.raises(ZeroDivisionError):
        thread_pool.map(lambda index: 1 / (index - 7), range(50))
    with pytest.raises(PoolClosed):
        thread_pool.map(str, range(3))


def test_map_creates_no_reference_cycles():
    array = np.zeros(3)
    reference = weakref.ref(array)
    gc.disable()
    try:
        with ThreadPool(2) as thread_pool:
            thread_pool.map(array.__getitem__, range(3))
        del array
        assert reference() is None
    finally:
        gc.enable()


@given(st.integers(1, 700), st.integers(1, 700), st.integers(16, 300), st.integers(0, 40))
def test_tile_cores_partition_the_image(height, width, size, halo):
    image, coverage_counts = (
        np.arange(height * width).reshape(height, width),
        np.zeros((height, width)),
    )
    for tile in split_tiles(height, width, size=size, halo=halo):
        coverage_counts[tile.core] += 1
        assert np.array_equal(image[tile.outer][tile.inner], image[tile.core])
    assert (coverage_counts == 1).all()


def get_blas_thread_count():
    return min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def test_blas_is_single_threaded_only_while_pool_is_open():
    with threadpool_limits(3, user_api="blas"):
        with ThreadPool(1):
            with ThreadPool(1):
                pass
            assert get_blas_thread_count() == 1
        assert get_blas_thread_count() == 3


def test_fork_does_not_deadlock_while_another_thread_uses_blas():
    script = """
import os, signal, threading, numpy as np, threadpoolctl
from denoise.kernels.thread_pool import ThreadPool
threadpoolctl.threadpool_limits(4)
matrix, started = np.ones((300, 300)), threading.Event()
def multiply_forever():
    with ThreadPool(1):
        started.set()
        while True:
            matrix @ matrix
threading.Thread(target=multiply_forever, daemon=True).start()
started.wait()
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(20)
        with ThreadPool(1):
            matrix @ matrix
        os._exit(threadpoolctl.threadpool_info()[0]["num_threads"] != 4)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=30)


def test_the_blas_limit_does_not_depend_on_which_thread_sets_it():
    with threadpool_limits(3, user_api="blas"), ThreadPoolExecutor(1) as executor:
        thread_pool = executor.submit(ThreadPool(1).__enter__).result()
        assert get_blas_thread_count() == 1
        thread_pool.__exit__()
        assert get_blas_thread_count() == 3


def test_map_raises_only_after_its_other_items_have_ended():
    caller_id, has_started, finished_items = threading.get_ident(), threading.Event(), []

    def run_item(item):
        if threading.get_ident() == caller_id:
            has_started.wait(5)
            raise ValueError("failed")
        has_started.set()
        time.sleep(0.1)
        finished_items.append(item)

    with ThreadPool(2) as thread_pool:
        with pytest.raises(ValueError, match="failed"):
            thread_pool.map(run_item, range(2))
        assert len(finished_items) == 1


@pytest.mark.parametrize(("available_bytes", "expected_count"), [(1 << 40, 6), (0, 3)])
def test_tiles_in_flight_follow_threads_and_memory(monkeypatch, available_bytes, expected_count):
    barrier, thread_ids = threading.Barrier(expected_count), set()

    def wait_for_other_tiles(plan, block, thread_pool):
        thread_ids.add(threading.get_ident())
        barrier.wait(timeout=60)
        return BlockResult(block.noisy.pixels[:, *block.inner])

    monkeypatch.setattr("denoise.pipeline.chunks.get_available_memory", lambda: available_bytes)
    monkeypatch.setattr("denoise.pipeline.partition.TILE_SIZES", {1: 32})
    monkeypatch.setattr(DenoisePlan, "denoise_block", wait_for_other_tiles)
    denoise(np.random.default_rng(0).normal(size=(64, 192)), sigma=1, threads=6)
    assert len(thread_ids) == expected_count
