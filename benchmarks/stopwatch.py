"""Runs a command, then prints its seconds and the peak memory, in bytes, of its largest process.

This is a small program of its own because a child's peak starts from that of its parent.
"""

import os
import sys
import time

started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print([time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)])
sys.exit(os.waitstatus_to_exitcode(status))
