import pytest


@pytest.fixture(params=["fast", "generic"])
def reader(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Runs the test once with each reader."""
    monkeypatch.setenv("SOURCES__SQL_DATABASE__FAST_READER", str(request.param == "fast"))
    return request.param
