import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sql_source.core.atomic import replacing, write_atomically
from sql_source.core.file_lock import locked

HOLDER = """
import pathlib, sys
from sql_source.core.file_lock import locked
with locked(pathlib.Path(sys.argv[1]), 0):
    print("locked", flush=True)
    sys.stdin.read()
"""


def is_free(file):
    try:
        with locked(file, 0):
            return True
    except OSError:
        return False


def test_a_lock_excludes_every_thread_and_any_thread_may_release_it(tmp_path):
    file, stack = tmp_path / "lock", ExitStack()
    stack.enter_context(locked(file, None))
    with ThreadPoolExecutor(1) as pool:
        assert not is_free(file)
        assert not pool.submit(is_free, file).result()
        pool.submit(stack.close).result()
    with locked(file, None):
        assert not is_free(file)
    assert is_free(file)


def test_a_lock_ends_when_its_process_is_killed(tmp_path):
    file, pipe = tmp_path / "lock", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", HOLDER, file], stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline().strip() == b"locked"
        assert not is_free(file)
        holder.kill()
    assert is_free(file)


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    file = tmp_path / "new" / "file"
    write_atomically(file, b"old", mode=0o600)
    with pytest.raises(KeyboardInterrupt), replacing(file) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert list(file.parent.iterdir()) == [file]
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"old", 0o600)
