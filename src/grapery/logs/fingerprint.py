"""Fingerprints that identify the log that a policy was fitted on, whatever its row order and file format.

A fingerprint is a URL query string, which is safe in a CSV cell. It holds the row count ("rows"), the sum of the row
hashes ("log"), their CRC-32 in order ("order"), a sketch that survives rounding ("moments") and, if the rows are
distinct, the smallest hashes ("sample"). If the labels determine the rewards, it holds the sum of the labels' hashes
("labels"). These keys and the hash values are a stored format. Matching ignores other keys, such as "luck".
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal
from urllib.parse import parse_qsl, urlencode

import numpy as np

from grapery.core.arrays import Array
from grapery.core.hashing import hash_columns
from grapery.core.labels import Labels, format_label
from grapery.logs.features import to_category_codes
from grapery.logs.log import Log, is_categorical
from grapery.logs.moment_sketch import RowColumns, compute_label_residuals, compute_sketch, is_near_copy

LogRelation = Literal["same", "reordered", "overlapping"]  # a rounded or rescaled copy overlaps

_SAMPLE_SIZE = 32
_SAMPLE_DTYPE = ">u8"
_SKETCH_DTYPE = ">f4"
_MIN_SAMPLE_MATCHES = 3  # fewer can be coincidence
# A row identifies its log only if this fraction and this number of the rows are distinct.
_MIN_DISTINCT_FRACTION = 0.99
_MIN_DISTINCT_ROWS = 100
_BOOLEAN_TEXTS = {"false": "0", "true": "1"}  # CSV and Parquet files read Booleans differently


def compute_fingerprint(log: Log, features: Sequence[str] = (), **provenance: object) -> str:
    """Return the fingerprint of the actions, rewards and `features` (or else states), followed by `provenance`."""
    rows = _select_columns(log, features)
    hashes = _hash_rows(rows)
    fields: dict[str, object] = {"rows": len(log), "log": _format_sum(hashes), "order": _format_crc(hashes)}
    distinct_hashes = np.unique(hashes)
    if distinct_hashes.size >= max(_MIN_DISTINCT_FRACTION * hashes.size, _MIN_DISTINCT_ROWS):
        fields["sample"] = distinct_hashes[:_SAMPLE_SIZE].astype(_SAMPLE_DTYPE).tobytes().hex()
    fields["moments"] = compute_sketch(rows).astype(_SKETCH_DTYPE).tobytes().hex()
    if _has_only_transition_noise(log, rows):
        fields["labels"] = _format_sum(rows.labels)
    return urlencode(fields | provenance)


def _has_only_transition_noise(log: Log, rows: RowColumns) -> bool:
    """Return whether a policy can overfit the log only through its transitions, which the sketch does not cover."""
    return not (log.is_one_step or rows.numbers or compute_label_residuals(rows).any())


def parse_fingerprint(fingerprint: str) -> dict[str, str]:
    return dict(parse_qsl(fingerprint))


def match_fingerprint(fingerprint: str, log: Log, features: Sequence[str] = ()) -> LogRelation | None:
    """Return how `log` relates to the log of `fingerprint`, or None if no shared rows are detected."""
    fields = parse_fingerprint(fingerprint)
    if not set(features) <= set(log.feature_names):
        return None
    relation = _match_rows(fields, log, features)
    if relation is None and any(isinstance(action, float) for action in log.actions):
        # A stored fingerprint may be of the same actions as text, in which 1.0 has its decimal point.
        return _match_rows(fields, replace(log, actions=list(map(str, log.actions))), features)
    return relation


def _match_rows(fields: dict[str, str], log: Log, features: Sequence[str]) -> LogRelation | None:
    rows = _select_columns(log, features)
    hashes = _hash_rows(rows)
    row_count = int(fields["rows"])
    if row_count == hashes.size and fields["log"] == _format_sum(hashes):
        return "same" if fields["order"] == _format_crc(hashes) else "reordered"
    if fields["log"] in (_format_sum(hashes[:row_count]), _format_sum(hashes[-row_count:])):
        return "overlapping"
    sample = np.frombuffer(bytes.fromhex(fields.get("sample", "")), _SAMPLE_DTYPE).astype(np.uint64)
    if np.isin(sample, hashes).sum() >= _MIN_SAMPLE_MATCHES:
        return "overlapping"
    if fields.get("labels") == _format_sum(rows.labels) and _has_only_transition_noise(log, rows):
        return "overlapping"
    sketch = np.frombuffer(bytes.fromhex(fields.get("moments", "")), _SKETCH_DTYPE)
    return "overlapping" if sketch.size and is_near_copy(rows, sketch, row_count) else None


def _format_sum(hashes: Array) -> str:
    return f"{int(hashes.sum()):016x}"


def _format_crc(hashes: Array) -> str:
    return f"{zlib.crc32(hashes.astype('<u8').tobytes()):08x}"


def _hash_rows(rows: RowColumns) -> Array:
    """Return a uint64 hash [N] of each row."""
    return hash_columns(rows.labels, *map(_encode_numbers, (rows.reward, *rows.numbers)))


def _select_columns(log: Log, features: Sequence[str]) -> RowColumns:
    """Return each row's action, reward and `features`, or its state if there are none."""
    label_words = [_hash_labels(log.actions, log.action)]
    numbers = []
    for column_index in map(log.feature_names.index, features):
        assert log.features is not None
        column = log.features[:, column_index]
        categories = log.categories[column_index]
        if is_categorical(categories):
            label_words.append(_hash_labels(categories, to_category_codes(column)))
        else:
            numbers.append(column)
    if not features:
        label_words.append(_hash_labels(log.states, log.state))
    return RowColumns(hash_columns(*label_words), numbers, log.reward)


def _hash_labels(labels: Labels, codes: Array) -> Array:
    """Return the CRC-32 of the text of `labels[code]` for each of `codes`, and 0 for the code -1."""
    texts = (format_label(label).lower() for label in labels)
    label_hashes = [zlib.crc32(_BOOLEAN_TEXTS.get(text, text).encode(errors="replace")) for text in texts]
    return np.array([*label_hashes, 0], np.uint64)[codes]


def _encode_numbers(numbers: Array) -> Array:
    """Return the bits of `numbers` in single precision, which survive a file that rounds the last digits."""
    with np.errstate(over="ignore"):
        rounded = np.nan_to_num(numbers, nan=np.inf).astype(np.float32) + np.float32(0)  # adding 0 turns -0 into 0
    return rounded.view(np.uint32).astype(np.uint64)
