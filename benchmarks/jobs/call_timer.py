"""Times one call, for the workloads in memory."""

import time


def time_call(call, data):
    """Prints the seconds. A small call comes first, so that lazy imports are not counted."""
    call(data[:1000])
    started = time.perf_counter()
    result = call(data)
    print(time.perf_counter() - started)
    return result
