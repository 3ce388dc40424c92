import weakref

from denoise.kernels.scratch import get_scratch_arrays, release_thread_memory


def test_scratch_buffer_is_retained_until_it_is_released():
    buffer_reference = weakref.ref(get_scratch_arrays("test", (100,))[0].base)
    assert buffer_reference() is not None
    release_thread_memory()
    assert buffer_reference() is None
