"""Take keys from the messages of PostgreSQL's pgoutput, as they arrive in a binary COPY.

https://www.postgresql.org/docs/current/protocol-logicalrep-message-formats.html (version 1)
https://www.postgresql.org/docs/current/sql-copy.html
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sql_source.core import buffers
from sql_source.core.buffers import Numbers
from sql_source.sources.sql.log.base import Gap, LoggedTable, LogSink

_COPY_HEADER, _COPY_END = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
# A row of the COPY: its number of fields, the length of the only one, the message's kind, and maybe an oid.
_ROW = struct.Struct("!hiBI")
_MESSAGE = 6  # where the message starts in a row
_INT32 = struct.Struct("!I")
_INT16 = struct.Struct("!H")
_BEGIN = struct.Struct("!QqI")  # where its commit record starts, when it committed, and its id
_INSERT, _UPDATE, _DELETE, _NEW, _TEXT, _NULL, _UNCHANGED = b"IUDNtnu"
_BEGINS, _COMMIT, _RELATION, _TRUNCATE = b"BCRT"
_NEEDLESS = b"OYM"  # an origin, a type, and a message of an application's


class Malformed(Exception):
    """The stream is not in the format that we asked for."""


@dataclass
class _Relation:
    """A table or a partition, as it was last described."""

    keys: dict[LoggedTable, list[int]]  # the places of each table's key among the columns
    width: int
    changes: list[int] = field(default_factory=list)  # where those rows of the COPY start


class _Values(NamedTuple):
    """One column of many rows."""

    kinds: Numbers
    starts: Numbers
    lengths: Numbers


class KeyDecoder:
    """Call `write` with the COPY's bytes, cut anywhere but in large pieces, and then `finish`.

    Python only finds where each message starts. NumPy then walks all of a relation's rows in step.
    """

    def __init__(
        self,
        tables: Mapping[int, Sequence[LoggedTable]],
        sink: LogSink,
        on_transaction: Callable[[int, int], None],
    ) -> None:
        """`tables` are by the oid of each relation. `on_transaction` gets a commit's place and its id."""
        self._tables, self._sink, self._on_transaction = tables, sink, on_transaction
        self._relations: dict[int, _Relation] = {}
        self._pending = bytearray()
        self._has_header = False

    def write(self, data: bytes) -> None:
        self._pending += data
        if not self._has_header:
            if not self._pending.startswith(_COPY_HEADER):
                if len(self._pending) >= len(_COPY_HEADER):
                    raise Malformed
                return
            del self._pending[: len(_COPY_HEADER)]
            self._has_header = True
        try:
            taken = self._take_rows()
            for relation in self._relations.values():
                self._take_keys(relation)
        except (struct.error, IndexError, KeyError, ValueError):
            raise Malformed from None
        del self._pending[:taken]

    def finish(self) -> None:
        if not self._has_header or self._pending != _COPY_END:
            raise Malformed

    def _take_rows(self) -> int:
        """Go through the whole rows that have arrived, and return their length."""
        data, relations, at, size = self._pending, self._relations, 0, len(self._pending)
        while at + _ROW.size <= size:
            fields, length, kind, oid = _ROW.unpack_from(data, at)
            if fields != 1 or length < 1:
                raise Malformed
            if (end := at + _MESSAGE + length) > size:
                break
            if kind in (_UPDATE, _INSERT, _DELETE):
                relations[oid].changes.append(at)
            elif kind != _COMMIT:
                self._decode(bytes(data[at + _MESSAGE : end]))
            at = end
        return at

    def _decode(self, message: bytes) -> None:
        kind = message[0]
        if kind == _BEGINS:
            commit, _, transaction = _BEGIN.unpack_from(message, 1)
            self._on_transaction(commit, transaction)
        elif kind == _RELATION:
            self._describe(message)
        elif kind == _TRUNCATE:
            for (oid,) in _INT32.iter_unpack(message[6:]):
                for table in self._tables.get(oid, ()):
                    self._sink.add_gap(table, Gap.TRUNCATED)
        elif kind not in _NEEDLESS:
            raise Malformed

    def _describe(self, message: bytes) -> None:
        """It comes before a relation's first change, and again whenever its definition may have changed."""
        (oid,) = _INT32.unpack_from(message, 1)
        at = message.index(0, message.index(0, 5) + 1) + 2  # past its schema, name and replica identity
        (width,) = _INT16.unpack_from(message, at)
        at += _INT16.size
        identity: dict[bytes, int] = {}
        for place in range(width):
            end = message.index(0, at + 1)
            if message[at] & 1:
                identity[message[at + 1 : end]] = place
            at = end + 9  # past its type
        if oid in self._relations:
            self._take_keys(self._relations[oid])
        self._relations[oid] = relation = _Relation({}, width)
        for table in self._tables.get(oid, ()):
            if all(name.encode() in identity for name in table.key):
                relation.keys[table] = [identity[name.encode()] for name in table.key]
            else:
                self._sink.add_gap(table, Gap.NO_KEYS)

    def _take_keys(self, relation: _Relation) -> None:
        """An update has the old key before the new row, if the key changed or is stored out of line."""
        changes, relation.changes = relation.changes, []
        if not (changes and relation.keys):
            return
        data, rows = np.frombuffer(self._pending, np.uint8), np.array(changes)
        starts = rows + _ROW.size  # of each message's first row, at the letter that tells its kind
        ends = rows + _MESSAGE + _numbers(data, rows + 2, 4)
        places = {place for key in relation.keys.values() for place in key}
        self._hand_over(relation, _walk(data, starts, ends, relation.width, places)[0])
        if (has_two := (data[rows + _MESSAGE] == _UPDATE) & (data[starts] != _NEW)).any():
            starts, ends = starts[has_two], ends[has_two]
            old, starts = _walk(data, starts, ends, relation.width, {*places, relation.width - 1})
            new = _walk(data, starts, ends, relation.width, places)[0]
            for place, values in new.items():
                is_old = values.kinds == _UNCHANGED
                new[place] = _Values(
                    *(np.where(is_old, a, b) for a, b in zip(old[place], values, strict=True))
                )
            self._hand_over(relation, new)

    def _hand_over(self, relation: _Relation, columns: Mapping[int, _Values]) -> None:
        for table, places in relation.keys.items():
            key = [columns[place] for place in places]
            if any((values.kinds != _TEXT).any() for values in key):
                self._sink.add_gap(table, Gap.NO_KEYS)
            else:
                texts = (buffers.gather(self._pending, each.starts, each.lengths, None) for each in key)
                self._sink.add_keys(table, [values.cast(pa.string()) for values in texts])


def _walk(
    data: Numbers, starts: Numbers, ends: Numbers, width: int, places: set[int]
) -> tuple[dict[int, _Values], Numbers]:
    """Find some columns of many rows, and where the last of those columns ends."""
    if (_numbers(data, starts + 1, 2) != width).any():
        raise Malformed
    columns, at = {}, starts + 3
    for place in range(max(places) + 1):
        kinds = data[at]
        is_text = kinds == _TEXT
        lengths = _numbers(data, at + 1, 4) * is_text
        values = _Values(kinds, at + 1 + 4 * is_text, lengths)
        at = values.starts + lengths
        if (at > ends).any() or not (is_text | (kinds == _NULL) | (kinds == _UNCHANGED)).all():
            raise Malformed
        if place in places:
            columns[place] = values
    return columns, at


def _numbers(data: Numbers, starts: Numbers, size: int) -> Numbers:
    """The unsigned big-endian numbers at these places. One that would pass the end is of no use."""
    digits = data.take(starts[:, None] + np.arange(size), mode="clip")
    return digits.view(f">u{size}").ravel().astype(np.int64)
