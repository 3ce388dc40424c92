"""A cache of decoded frames, since reading one back costs far less than decoding it again."""

import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

# The cache uses the larger of the two limits. The frame count spans the chunk that is being written
# and the one that is being read.
CACHE_BYTES, CACHE_FRAME_COUNT = 2**28, 64
MAX_IN_MEMORY_BYTES = 2**24  # a larger cache moves to a temporary file


class PlaneCache:
    """Holds the latest frames whose planes are shaped like `template`, until `resources` closes."""

    def __init__(self, template: Sequence[NDArray], resources: ExitStack) -> None:
        self._shapes, self._dtype = [plane.shape for plane in template], template[0].dtype
        self._offsets = [0, *accumulate(plane.nbytes for plane in template)]
        self.capacity = max(CACHE_FRAME_COUNT, CACHE_BYTES // self._offsets[-1])
        self._slots: OrderedDict[int, int] = OrderedDict()  # by frame index, oldest first
        self._file = resources.enter_context(
            tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, buffering=0)  # noqa: SIM115
        )

    def __contains__(self, frame_index: int) -> bool:
        return frame_index in self._slots

    def store_frame(self, frame_index: int, planes: Sequence[NDArray]) -> None:
        """Store `planes`, unless they have other shapes. A full disk disables the cache."""
        shapes = [plane.shape for plane in planes]
        if frame_index in self or shapes != self._shapes or not self.capacity:
            return
        is_full = len(self._slots) >= self.capacity
        slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
        with suppress(OSError):
            self._file.seek(slot * self._offsets[-1])
            arrays = (np.ascontiguousarray(plane, self._dtype) for plane in planes)
            if sum(self._file.write(array.data) for array in arrays) == self._offsets[-1]:
                self._slots[frame_index] = slot
                return
        self.capacity = 0
        self._slots.clear()
        self._file.close()

    def read_plane(self, frame_index: int, plane_index: int) -> NDArray:
        plane = np.empty(self._shapes[plane_index], self._dtype)
        self._file.seek(self._slots[frame_index] * self._offsets[-1] + self._offsets[plane_index])
        self._file.readinto(plane.data)
        return plane
