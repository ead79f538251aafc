import numpy as np

from chunkplan._viewer import frame


def test_memory_is_reused_clean_and_only_once_no_view_of_it_is_left():
    shape, dtype = (700, 700), np.dtype("f4")
    frame.spare_buffers.clear()
    frame.prepare_spare_buffer(700 * 700 * 4)
    first = frame.pooled_zeros(shape, dtype)
    first[...], address = 7, first.ctypes.data
    part = first.reshape(1, *shape)[0, 5:].T
    del first
    assert not np.shares_memory(frame.pooled_zeros(shape, dtype), part)
    del part
    second = frame.pooled_zeros(shape, dtype)
    assert (second.ctypes.data, second.any(), second.flags.writeable) == (address, False, True)
