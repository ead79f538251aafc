"""What a piece of work allocates."""

import tracemalloc


def traced(work):
    """Its result, and the peak of the bytes that all threads allocated meanwhile.

    Call it through the fixture `alone`, so that no other test's threads count.
    """
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
