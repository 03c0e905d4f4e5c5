"""Dictionary encoding of label columns: one sorted list of labels, and an integer code for each cell."""

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from grapery.core.arrays import Array, find_unique_with_inverse
from grapery.core.labels import find_label_indices, format_label, parse_labels
from grapery.io.tables.schema import FORMULA_PREFIX_PATTERN

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

type EncodedLabels = tuple[list[Any], list[Array]]  # the labels, and each column's codes; -1 for an empty cell

_ESCAPED_FORMULA = re.compile("'" + FORMULA_PREFIX_PATTERN)


def encode_integer_labels(columns: list[Array]) -> EncodedLabels:
    """Encode columns of integers, in which empty cells are masked."""
    labels, all_codes = find_unique_with_inverse(np.concatenate([np.ma.compressed(column) for column in columns]))
    boundaries = np.cumsum([np.ma.count(column) for column in columns[:-1]], dtype=int)
    codes = np.split(all_codes.astype(np.int32, copy=False), boundaries)
    for index, column in enumerate(columns):
        if np.ma.is_masked(column):
            padded_codes = np.full(column.size, -1, np.int32)
            padded_codes[~np.ma.getmaskarray(column)] = codes[index]
            codes[index] = padded_codes
    return labels.tolist(), codes


def encode_text_labels(connection: DuckDBPyConnection, expressions: list[str], is_text_source: bool) -> EncodedLabels:
    """Encode SQL expressions over the table `cells`. Only the distinct strings are fetched into Python."""
    union = " UNION ".join(f"SELECT DISTINCT {text} AS x FROM cells WHERE x IS NOT NULL" for text in expressions)
    connection.sql(f"CREATE TEMP TYPE label_text AS ENUM ({union})")
    texts = connection.sql("SELECT enum_range(NULL::label_text)").fetchall()[0][0]
    if is_text_source:
        texts = [text[1:] if _ESCAPED_FORMULA.match(text) else text for text in map(str.strip, texts)]
    nonblank_indices = [index for index, text in enumerate(texts) if text.strip()]
    label_codes = np.full(len(texts) + 1, -1, np.int32)  # by enum code; the last entry is for NULL
    labels, label_codes[nonblank_indices] = parse_labels([texts[index] for index in nonblank_indices])
    queries = [f"SELECT coalesce(enum_code(({text})::label_text)::INT, -1) AS x FROM cells" for text in expressions]
    codes = [label_codes[connection.sql(query).fetchnumpy()["x"]] for query in queries]
    connection.sql("DROP TYPE label_text")
    return labels, codes


def restore_object_labels(encoded: EncodedLabels, objects: Mapping[str, Hashable]) -> EncodedLabels:
    """Replace strings with the data frame's objects. Equal objects, such as (1, 2) and (1.0, 2), become one label."""
    texts, codes = encoded
    restored = [objects.get(format_label(text), text) for text in texts]
    labels = list(dict.fromkeys(restored))
    new_codes = np.append(find_label_indices(restored, labels), -1).astype(np.int32)
    return labels, [new_codes[column] for column in codes]
