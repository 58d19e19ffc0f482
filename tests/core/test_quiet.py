import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from sql_source.core.quiet import ignoring_warnings


def warn(category=UserWarning):
    warnings.warn("careful", category, stacklevel=1)


def test_a_warning_is_ignored_only_in_its_block_on_its_thread_and_of_its_category():
    warnings.simplefilter("error")
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(int).result()
        with ignoring_warnings(UserWarning):
            warn()
            with pytest.raises(UserWarning):
                other_thread.submit(warn).result()
            with pytest.raises(FutureWarning):
                warn(FutureWarning)
    with pytest.raises(UserWarning):
        warn()
