import pytest

from sql_source.explore.context import get_context


@pytest.fixture
def context(project):
    return get_context()
