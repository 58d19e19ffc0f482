import datetime as dt

import pytest

from sql_source.core.durations import in_words, parse_duration


@pytest.mark.parametrize(
    ("text", "words"),
    [("90s", "1 minute 30 seconds"), ("1.5 days", "1 day 12 hours"), ("2w", "2 weeks"), ("0s", "0 seconds")],
)
def test_a_duration_is_read_and_put_in_words(text, words):
    assert in_words(parse_duration(text)) == words


@pytest.mark.parametrize("text", ["soon", "5", "-1h", "2M", "2 months", "9" * 400 + "w"])
def test_other_text_is_no_duration(text):
    assert parse_duration(text) is None


def test_a_time_in_the_future_has_no_age():
    assert in_words(dt.timedelta(hours=-1)) == "0 seconds"
