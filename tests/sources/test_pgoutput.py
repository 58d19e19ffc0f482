"""The decoder of pgoutput, against streams that are made here, whole and damaged."""

import struct
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from sql_source.sources.sql.log.base import Gap, LoggedTable
from sql_source.sources.sql.log.pgoutput import KeyDecoder, Malformed

TABLE = LoggedTable(None, "t", ("c", "a"))
UNCHANGED = object()
keys = st.tuples(st.text(max_size=5), st.text(max_size=5))
others = st.sampled_from([None, UNCHANGED]) | st.text(max_size=9)
changes = st.lists(st.tuples(st.sampled_from(["insert", "update", "move", "delete"]), keys, keys, others))


class Sink:
    def __init__(self):
        self.keys, self.gaps = [], []

    def add_keys(self, table, keys):
        self.keys += zip(*(array.to_pylist() for array in keys), strict=True)

    def add_gap(self, table, gap):
        self.gaps.append(gap)


def row(key, other):
    def value(text):
        if text is None or text is UNCHANGED:
            return b"n" if text is None else b"u"
        return b"t" + struct.pack("!I", len(text.encode())) + text.encode()

    return struct.pack("!H", 4) + b"".join(map(value, (key[1], other, key[0], other)))


def relation(identity="ac"):
    columns = (bytes([name in identity]) + name.encode() + b"\0" + bytes(8) for name in "abcd")
    return b"R\0\0\0\7public\0t\0d\0\4" + b"".join(columns)


def message(kind, old, new, other):
    return {
        "insert": b"I\0\0\0\7N" + row(new, other),
        "update": b"U\0\0\0\7N" + row(new, other),
        "move": b"U\0\0\0\7K" + row(old, None) + b"N" + row(new, other),
        "delete": b"D\0\0\0\7O" + row(new, other),
    }[kind]


def stream(*messages):
    begin = b"B" + struct.pack("!QqI", 99, 0, 5)
    rows = (struct.pack("!hi", 1, len(each)) + each for each in (begin, *messages, b"C" + bytes(25)))
    return b"PGCOPY\n\xff\r\n\0" + bytes(8) + b"".join(rows) + b"\xff\xff"


def decode(data, step):
    sink, transactions = Sink(), []
    decoder = KeyDecoder({7: [TABLE]}, sink, lambda *found: transactions.append(found))
    for start in range(0, len(data), step):
        decoder.write(data[start : start + step])
    decoder.finish()
    return sink, transactions


@given(changes, st.integers(1, 300))
def test_every_key_is_found_however_the_stream_is_cut(changes, step):
    sink, transactions = decode(stream(relation(), *(message(*each) for each in changes)), step)
    expected = [key for kind, old, new, _ in changes for key in ([old, new] if kind == "move" else [new])]
    assert (sorted(sink.keys), sink.gaps, transactions) == (sorted(expected), [], [(99, 5)])


@given(changes, st.lists(st.tuples(st.integers(0, 9999), st.binary(max_size=3)), min_size=1, max_size=4))
def test_a_damaged_stream_gives_whole_keys_or_is_called_malformed(changes, damage):
    data = bytearray(stream(relation(), *(message(*each) for each in changes), b"T\0\0\0\1\0\0\0\0\7"))
    for place, junk in damage:
        data[place % len(data) : place % len(data) + (len(junk) or 1)] = junk
    with suppress(Malformed):
        assert all(type(value) is str for key in decode(bytes(data), 50)[0].keys for value in key)


def test_a_stream_that_ends_early_is_never_taken_for_a_whole_one():
    data, accepted = stream(relation(), message("move", ("a", "b"), ("c", "d"), "x")), []
    for end in range(len(data) + 1):
        with suppress(Malformed):
            decode(data[:end], 7)
            accepted.append(end)
    assert accepted == [len(data)]


def test_changes_that_name_no_key_are_a_gap():
    insert = message("insert", ("", ""), ("a", "b"), None)
    assert decode(stream(relation(identity="a"), insert), 99)[0].gaps == [Gap.NO_KEYS]
    assert decode(stream(relation(), message("delete", ("", ""), (None, "b"), None)), 99)[0].gaps == [
        Gap.NO_KEYS
    ]
