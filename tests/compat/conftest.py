import pytest

from sql_source.core.config import ASSIGNED


@pytest.fixture(autouse=True)
def forget_assigned_settings():
    yield
    ASSIGNED.clear()
