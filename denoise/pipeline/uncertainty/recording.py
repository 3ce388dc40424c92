"""Storage of a result's uncertainty while the result's planes are computed."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.channels import join_channel_groups
from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.core.phase import rotate_stds
from denoise.pipeline.spill import SpillBuffer

MAX_IN_MEMORY_BYTES = 1 << 26
UNCERTAINTY_ENCODING = SampleEncoding(np.dtype(np.float32))


class UncertaintyRecorder:
    """Stores each plane of the uncertainty when that plane of `result` is computed.

    Computing a frame of `result` appends its uncertainty to its channel group's entry in `queues`.
    """

    def __init__(self, source: Image, result: Image, queues: Sequence[deque[NDArray]]) -> None:
        self._result = result
        self._read_phase, source = source.read_phase, replace(source, read_phase=None)
        streams = list(map(_drain_queue, queues))
        self._joined = join_channel_groups(source, streams, UNCERTAINTY_ENCODING, keep_masked=False)
        shape = (source.plane_count, *source.plane_shape)
        byte_count = math.prod(shape) * UNCERTAINTY_ENCODING.dtype.itemsize
        self._spill = SpillBuffer(on_disk=shape[0] > 1 and byte_count > MAX_IN_MEMORY_BYTES)
        self._planes = self._spill.allocate(shape, UNCERTAINTY_ENCODING.dtype)
        self._is_stored = np.zeros(source.plane_count, bool)
        self._unread_results: dict[int, NDArray] = {}

    @property
    def image(self) -> Image:
        """The result with its `uncertainty`, whose planes can be read repeatedly."""
        uncertainty = replace(self._joined, read=self._read_uncertainty)
        return replace(self._result, read=self._read_result, uncertainty=uncertainty)

    def store_remaining_planes(self) -> None:
        """Compute the planes that were not read, and keep only their uncertainty."""
        for plane_index in np.flatnonzero(~self._is_stored).tolist():
            self._read_result(plane_index)

    def _read_result(self, plane_index: int) -> NDArray:
        if plane_index in self._unread_results:
            return self._unread_results.pop(plane_index)
        plane = self._result.read(plane_index)
        stds = self._joined.read(plane_index)
        if self._read_phase:
            stds = rotate_stds(stds, self._read_phase(plane_index))
        self._planes[plane_index] = stds
        self._is_stored[plane_index] = True
        self._spill.release_pages()
        return plane

    def _read_uncertainty(self, plane_index: int) -> NDArray:
        if not self._is_stored[plane_index]:
            self._unread_results[plane_index] = self._read_result(plane_index)
        plane = np.array(self._planes[plane_index])
        self._spill.release_pages()
        return plane


def _drain_queue(queue: deque[NDArray]) -> Iterator[NDArray]:
    while queue:
        yield queue.popleft()
