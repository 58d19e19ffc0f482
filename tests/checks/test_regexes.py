"""A regex means what it means to Python's `re.search`."""

import os
import random
import re

import pytest

from sql_source.checks.rules.regexes import to_re2
from tests.checks.helpers import validator

TEXTS = ",a,ab,ab\n,a\nb,\n,aB_9,é٣,½,a\u00a0b,\x1c,[a],a{2},-,İ,a$,^,\0".split(",")  # noqa: SIM905
PARTS = r"""
    a b é . ^ $ | ( ) (?: * + ? {2} {,2} {1,} {02} { } ] - \d \D \w \W \s \S \b \A \Z \n \. \$ \x61 \1 \é \0
    [ab] [^a] [\w-] [^\s] [\W] [a-z] []a] [[:a:]] [$^] [\d\]] [\b] (?=a) (?<!a) (?i) (?s) (?m) (a$) (b|$)
""".split()  # noqa: SIM905


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_random_regexes_agree_with_python():
    rng, data = random.Random(1), validator(x=TEXTS)
    for _ in range(int(os.environ.get("REGEX_TRIES", "400"))):
        regex = "".join(rng.choices(PARTS, k=rng.randint(1, 4)))
        try:
            wanted = [text for text in TEXTS if not re.search(regex, text)]
        except re.error:
            continue
        assert (
            data.expect_column_values_to_match_regex("x", regex).result["partial_unexpected_list"] == wanted
        ), regex


@pytest.mark.parametrize(
    "regex", [r"^[\w.+-]+@\w+\.[a-z]{2,}$", r"^(\d{5}|\d{5}-\d{4})$", r"^a$|^b$", r"(?s).*"]
)
def test_everyday_regexes_stay_in_sql(regex):
    assert "$" not in to_re2(regex)


def test_a_regex_too_large_for_re2_goes_to_python():
    result = validator(x=["a" * 1500, "a"]).expect_column_values_to_match_regex("x", "a{1500}")
    assert result.result["partial_unexpected_list"] == ["a"]
