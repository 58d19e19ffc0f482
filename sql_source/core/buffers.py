"""Build Arrow arrays directly on bytes and NumPy arrays. Unlike `pa.array`, this does not import pandas."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

Numbers = np.ndarray[Any, Any]


def binary(data: bytes | bytearray, offsets: Numbers, valid: Numbers | None = None) -> pa.Array:
    """The values that lie between consecutive offsets."""
    parts = [_bitmap(valid), pa.py_buffer(offsets.astype(np.int32, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, parts)


def gather(data: bytes | bytearray, starts: Numbers, lengths: Numbers, valid: Numbers | None) -> pa.Array:
    """Values that lie apart: view them and the gaps between them as one array, and take every other item."""
    offsets = np.empty(2 * len(starts), np.int32)
    offsets[0::2], offsets[1::2] = starts, starts + lengths
    indices = pa.py_buffer(np.arange(0, len(offsets), 2, dtype=np.int32))
    return binary(data, offsets).take(
        pa.Array.from_buffers(pa.int32(), len(starts), [_bitmap(valid), indices])
    )


def numbers(values: Numbers, valid: Numbers | None) -> pa.Array:
    parts = [_bitmap(valid), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), parts)


def _bitmap(valid: Numbers | None) -> pa.Buffer | None:
    return None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
