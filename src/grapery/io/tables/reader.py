"""Reading typed columns from a table in any format, with error messages that name the line and the cell."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np

from grapery.core.arrays import Array
from grapery.core.errors import InputError
from grapery.core.labels import Labels, find_near_duplicates, format_label_preview
from grapery.core.memory import require_memory
from grapery.io.files import require_file
from grapery.io.tables import parsing, sql
from grapery.io.tables.csv_reader import CsvSource
from grapery.io.tables.dataframe_reader import create_dataframe_source
from grapery.io.tables.filters import build_case_insensitive_filter_sql, build_filter_sql
from grapery.io.tables.label_encoding import (
    EncodedLabels,
    encode_integer_labels,
    encode_text_labels,
    restore_object_labels,
)
from grapery.io.tables.parquet_reader import PARQUET_EXTENSIONS, ParquetSource
from grapery.io.tables.parsing import AMBIGUOUS_GROUPING_FLAG, DECIMAL_COMMA, DECIMAL_POINT
from grapery.io.tables.schema import MAX_CELL_LENGTH_IN_MESSAGE, TableSchema, find_filter_column
from grapery.io.tables.sources import TableInput, TableSource, is_dataframe
from grapery.io.tables.workbook_reader import WORKBOOK_EXTENSIONS, WorkbookSource

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

type ColumnType = Literal["number", "boolean", "date", "text"]

# An error about a cell reads "TABLE, line N: COLUMN is 'CELL', MESSAGE".
NOT_FINITE_MESSAGE = "but it must be a finite number; correct it"
NOT_A_PROBABILITY_MESSAGE = "but a probability is a number from 0 to 1; correct it"

_NEAR_DUPLICATE_HINT = "spell them alike or, if they do differ, pass exact_labels=True or --exact-labels"
_ZONE_ABBREVIATION = re.compile(r"(?!(UTC|GMT|AM|PM)$)[A-Z]{2,}", re.IGNORECASE)
_UNSUPPORTED_EXTENSIONS = (
    *(".json", ".pkl", ".pickle", ".npy", ".npz", ".zip"),
    *(".feather", ".mat", ".rds", ".rdata", ".dta"),
)


def create_table_source(source: TableInput, schema: TableSchema, sheet: str | None = None) -> TableSource:
    """Return the reader for a data frame or a file's extension. `schema` identifies the header and the sheet."""
    if is_dataframe(source):
        _reject_sheet("the data frame", sheet)
        return create_dataframe_source(source)
    path = require_file(source)
    extension = path.suffix.lower()
    if extension in WORKBOOK_EXTENSIONS:
        return WorkbookSource(path, schema, sheet)
    _reject_sheet(str(path), sheet)
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise InputError(
            f"{path} is not a format that a {schema.table_type} table is read from; save it as CSV, Parquet or .xlsx"
        )
    require_memory(2 * path.stat().st_size, f"reading {path}", "split the file, or use a larger machine")
    return ParquetSource(path) if extension in PARQUET_EXTENSIONS else CsvSource(path, schema)


def _reject_sheet(table_name: str, sheet: str | None) -> None:
    if sheet is not None:
        raise InputError(f"{table_name} is not a workbook, so it has no sheet {sheet!r}; omit sheet")


@contextmanager
def open_table(
    source: TableInput,
    schema: TableSchema,
    where: Mapping[str, object] | None = None,
    sheet: str | None = None,
    exact_labels: bool = False,
) -> Iterator[TableReader]:
    """Yield a reader of the rows that match `where`. With `exact_labels`, near-duplicate labels are accepted."""
    if where is not None and not isinstance(where, Mapping):
        raise InputError(f"where is {where!r}; map columns to values, as in where={{'site': 2}}")
    table_source = create_table_source(source, schema, sheet)
    with sql.open_read_connection(table_source.name) as connection:
        yield TableReader(connection, table_source, schema, where or {}, exact_labels)


class TableReader:
    """The columns of a table, by their canonical names.

    Call `load_columns` once, to parse the source into the DuckDB table `cells`. Then call the `read_*` methods.
    """

    def __init__(
        self,
        connection: DuckDBPyConnection,
        source: TableSource,
        schema: TableSchema,
        where: Mapping[str, object],
        exact_labels: bool,
    ) -> None:
        self._connection = connection  # queries use `sql`, which runs on every core, and not `execute`, which streams
        self._source = source
        self._exact_labels = exact_labels
        self._text_label_indices: set[int] = set()
        self.name = source.name
        self.is_text_source = source.is_text_source
        self.row_count = 0
        self.column_names = source.column_names
        self.column_indices = schema.locate_columns(self.column_names, self.name)
        self._filters = {find_filter_column(name, self.column_names, self.name): value for name, value in where.items()}
        self._scan = source.scan(connection, list(dict.fromkeys([*self.column_indices.values(), *self._filters])))
        description = connection.sql(f"DESCRIBE SELECT * FROM {self._scan.relation}").fetchall()
        self._sql_types = {int(name[1:]): sql_type for name, sql_type, *_ in description if name[1:].isdigit()}
        self._row_condition = " AND ".join(
            [self._build_not_header_sql(), *map(self._build_candidate_row_sql, self._filters)]
        )

    def __contains__(self, column: str) -> bool:
        return column in self.column_indices

    def get_header_name(self, column: str) -> str:
        """Return the name that `column` has in the source."""
        return self.column_names[self.column_indices[column]]

    def is_string_column(self, column: str) -> bool:
        """Return whether the source declares `column` as strings."""
        index = self.column_indices[column]
        return index in self._scan.string_columns and parsing.is_text_type(self._sql_types[index])

    def infer_column_types(self, columns: Sequence[str]) -> dict[str, ColumnType]:
        """Return the type of each column. Numbers with a few typos count as numbers."""
        types: dict[str, ColumnType] = dict.fromkeys(columns, "number")
        aggregates = {}
        for column, (index, sql_type) in zip(columns, self._get_sql_types(columns).items(), strict=True):
            if parsing.is_date_type(sql_type):
                types[column] = "date"
            elif parsing.is_temporal_type(sql_type):
                raise InputError(f"{self.name} has times in {column!r}; use a number made from them, such as an age")
            if sql_type == "BOOLEAN":
                types[column] = "boolean"
            if parsing.is_text_type(sql_type):
                aggregates[column] = parsing.build_type_inference_sql(index, sql_type, self.is_string_column(column))
        if aggregates:
            query = f"SELECT [{', '.join(aggregates.values())}] FROM {self._scan.relation} WHERE {self._row_condition}"
            types |= dict(zip(aggregates, self._fetch_scalar(query), strict=True))
        return types

    def load_columns(
        self,
        labels: Sequence[str],
        numbers: Sequence[str],
        booleans: Sequence[str] = (),
        times: Sequence[str] = (),
        nullable: Sequence[str] = (),
    ) -> None:
        """Parse, in one pass, those of these columns that are present.

        `times` hold numbers or ISO dates. `nullable` are the numbers, Booleans and times that may have missing values.
        """
        parsers = {}
        for index, sql_type in self._get_sql_types(labels).items():
            parsers[index] = parsing.build_label_sql(index, sql_type)
        for index, sql_type in self._get_sql_types(numbers).items():
            parsers[index] = parsing.build_number_sql(index, sql_type, self._source.delimiter)
        for index, sql_type in self._get_sql_types(booleans).items():
            parsers[index] = parsing.build_boolean_sql(index, sql_type)
        time_types = self._get_sql_types(times)
        for index, sql_type in time_types.items():
            parsers[index] = parsing.build_time_sql(index, sql_type)
        if time_types or any(map(parsing.is_temporal_type, self._sql_types.values())):
            self._connection.sql("SET SESSION TimeZone = 'UTC'")  # so that no result depends on the machine's time zone

        self._create_cells_table(list(parsers.values()), nullable)
        self.row_count = self._fetch_scalar("SELECT count(*) FROM cells")
        self._text_label_indices = {index for index, parser in parsers.items() if parser.has_text_column}
        self._validate_rows()
        for index, sql_type in time_types.items():
            if parsing.is_text_type(sql_type):
                self._validate_time_zones(index)
        self._resolve_decimal_marks([index for index, parser in parsers.items() if parser.has_decimal_mark_column])

    def load_source_rows(self) -> tuple[DuckDBPyConnection, dict[str, str]]:
        """Create the table `source_rows`, with every unparsed column. Return its connection and SQL types by name."""
        indices = list(range(len(self.column_names)))
        scan = self._scan if self._source.delimiter else self._source.scan(self._connection, indices)  # CSV has all
        self._connection.sql("SET SESSION TimeZone = 'UTC'")
        self._connection.sql(
            f"CREATE TEMP TABLE source_rows AS SELECT {', '.join(f'c{index}' for index in indices)} "
            f"FROM {scan.relation} WHERE ({scan.nonempty_condition}) AND {self._row_condition}"
        )
        description = self._connection.sql("DESCRIBE source_rows").fetchall()
        return self._connection, {name: sql_type for name, sql_type, *_ in description}

    def read_numbers(self, column: str) -> Array:
        """Return floats, with NaN where a cell is not a number."""
        return self._fetch_array(f"coalesce(value{self.column_indices[column]}, 'NaN'::DOUBLE)")

    def read_finite_numbers(self, column: str, message: str = NOT_FINITE_MESSAGE) -> Array:
        values = self.read_numbers(column)
        self.require_rows(np.isfinite(values), column, message)
        return values

    def read_nullable_numbers(self, column: str, message: str) -> Array:
        """Return finite floats, with NaN for missing values. `column` must have been loaded as `nullable`."""
        index = self.column_indices[column]
        self._reject_rows(f"(invalid{index} AND value{index} IS NULL) OR isinf(value{index})", index, message)
        return self.read_numbers(column)

    def read_nullable_dates(self, column: str, message: str) -> Array:
        """Return seconds since 1970, or NaN. `column` must have been loaded in `times` and as `nullable`."""
        index = self.column_indices[column]
        if not parsing.is_date_type(self._sql_types[index]):  # a number is a valid time, but not a date
            number = f"zone{index} IS NULL AND " if parsing.is_text_type(self._sql_types[index]) else ""
            self._reject_rows(f"{number}NOT isnan(value{index})", index, message)
        return self.read_nullable_numbers(column, message)

    def read_booleans(self, column: str) -> Array:
        """Return Booleans, which are all False if the table has no such column."""
        if column not in self:
            return np.zeros(self.row_count, np.bool_)
        index = self.column_indices[column]
        message = "but it must be true or false; write true, false, 1 or 0"
        self._reject_rows(f"value{index} IS NULL OR value{index} NOT IN (0, 1)", index, message)
        return self._fetch_array(f"value{index} = 1")

    def read_integer_timestamps(self, column: str) -> Array | None:
        """Return times as exact integers if a float would round them, and None otherwise."""
        index = self.column_indices[column]
        ticks = self._fetch_array(f"ticks{index}")
        if np.ma.is_masked(ticks):
            return None
        if parsing.is_text_type(self._sql_types[index]) and not (ticks % 1000).any():  # no nanosecond digits
            return None
        return np.asarray(ticks)

    def is_time_of_day(self, column: str) -> bool:
        """Return whether the column's first cell is a time with no date."""
        condition = rf"regexp_matches(c{self.column_indices[column]}::VARCHAR, '^\s*\d\d?:\d\d')"
        return bool(self._fetch_from_source(0, condition))

    def read_labels(self, *columns: str) -> EncodedLabels:
        """Return the sorted labels of all these columns together, and each column's codes; -1 for an empty cell."""
        indices = [self.column_indices[column] for column in columns]
        has_text = " OR ".join(f"text{index} IS NOT NULL" for index in indices if index in self._text_label_indices)
        if has_text and self._find_first_row(has_text) is not None:
            expressions = [
                f"coalesce(text{index}, value{index}::VARCHAR)"
                if index in self._text_label_indices
                else f"value{index}::VARCHAR"
                for index in indices
            ]
            encoded = encode_text_labels(self._connection, expressions, self._source.is_text_source)
        else:
            encoded = encode_integer_labels([self._fetch_array(f"value{index}::BIGINT") for index in indices])
        objects = {
            text: label
            for index in reversed(indices)  # so that the first column takes precedence
            for text, label in self._scan.label_objects.get(index, {}).items()
        }
        return restore_object_labels(encoded, objects) if objects else encoded

    def read_texts(self, column: str) -> Array | None:
        """Return the cells of a column of labels as they are written, or None if one is an integer or is empty."""
        index = self.column_indices[column]
        if index not in self._text_label_indices or self._find_first_row(f"text{index} IS NULL") is not None:
            return None
        return self._fetch_array(f"text{index}")

    def read_required_labels(self, *columns: str) -> EncodedLabels:
        """As `read_labels`, but reject empty cells."""
        labels, codes = self.read_labels(*columns)
        for column, column_codes in zip(columns, codes, strict=True):
            self.require_rows(column_codes >= 0, column, "but every row needs one; fill it in, or delete the row")
        return labels, codes

    def reject_near_duplicate_labels(
        self, labels: Labels, codes: Mapping[str, Array], pairs: Iterable[tuple[int, int]] | None = None
    ) -> None:
        """Reject labels that differ only in case or padding, at the first row with the rarer spelling.

        `codes` has each column's indices into `labels`. `pairs` restricts the check to those pairs of indices.
        """

        def count_occurrences(code: int) -> int:
            return sum(int(np.count_nonzero(column_codes == code)) for column_codes in codes.values())

        if self._exact_labels:
            return
        for pair in find_near_duplicates(labels) if pairs is None else pairs:
            rare_code, frequent_code = sorted(pair, key=count_occurrences)
            message = f"which looks like {labels[frequent_code]!r}; {_NEAR_DUPLICATE_HINT}"
            for column, column_codes in codes.items():
                self.require_rows(column_codes != rare_code, column, message)

    def require_rows(self, is_valid: Array, column: str, message: str) -> None:
        """Raise `InputError` for the cell of `column` in the first row where `is_valid` is False."""
        if not is_valid.all():
            self._raise_cell_error(int(is_valid.argmin()), self.column_indices[column], message)

    def describe_row(self, row: int) -> str:
        """Return the table's name and the row's location in the source."""
        return f"{self.name}, {self._source.describe_row(self._fetch_from_source(row, 'source_row'))}"

    def _get_sql_types(self, columns: Sequence[str]) -> dict[int, str]:
        """Return the SQL types of the columns that are present, by column index."""
        indices = [self.column_indices[column] for column in columns if column in self]
        return {index: self._sql_types[index] for index in indices}

    def _build_not_header_sql(self) -> str:
        """Return a condition that excludes the repeated headers of concatenated files."""
        if not self._source.is_text_source:
            return "true"
        differences = [
            f"c{index} IS DISTINCT FROM {sql.quote_literal(self.column_names[index])}"
            for index in self.column_indices.values()
        ]
        return f"CASE WHEN {differences[0]} THEN true ELSE {' OR '.join(differences)} END"

    def _build_filter_sql(self, index: int) -> str:
        return build_filter_sql(index, self._sql_types[index], self._filters[index], self._source.is_text_source)

    def _build_candidate_row_sql(self, index: int) -> str:
        """Return the filter, widened to cells that differ only in case, which `_validate_rows` then rejects."""
        if self._exact_labels:
            return self._build_filter_sql(index)
        near_match = build_case_insensitive_filter_sql(index, self._sql_types[index], self._filters[index])
        return f"({self._build_filter_sql(index)} OR {near_match})"

    def _create_cells_table(self, parsers: list[parsing.ColumnSql], nullable: Sequence[str]) -> None:
        inner_select = ["*", *(parser.inner_select for parser in parsers if parser.inner_select)]
        condition = f"({self._scan.nonempty_condition}) AND {self._row_condition}"
        inner_query = f"SELECT {', '.join(inner_select)} FROM {self._scan.relation} WHERE {condition}"
        outer_select = [parser.outer_select for parser in parsers]
        outer_select += [f"{self._build_filter_sql(index)} AS matches{index}" for index in self._filters]
        for index, sql_type in self._get_sql_types(nullable).items():
            outer_select.append(f"{parsing.build_invalid_cell_sql(index, sql_type)} AS invalid{index}")
        outer_select.append(f"{self._scan.overflow_condition} AS overflow")
        self._connection.sql(f"CREATE TEMP TABLE cells AS SELECT {', '.join(outer_select)} FROM ({inner_query})")

    def _validate_rows(self) -> None:
        if not self.row_count:
            raise self._make_no_rows_error()
        if self._source.delimiter and (row := self._find_first_row("overflow")) is not None:
            raise InputError(
                f"{self.describe_row(row)} has more cells than the header; put quotes around a cell that "
                f"holds {self._source.delimiter!r}, such as a number with a decimal comma"
            )
        for index, value in self._filters.items():
            message = f"which looks like the filter's value {value!r}; {_NEAR_DUPLICATE_HINT}"
            self._reject_rows(f"matches{index} IS NOT true", index, message)

    def _make_no_rows_error(self) -> InputError:
        if not self._filters:
            return InputError(f"{self.name} has no rows; check the file")
        clauses = []
        for index, value in self._filters.items():
            query = f"SELECT DISTINCT c{index}::VARCHAR FROM {self._scan.relation} ORDER BY 1 LIMIT 7"
            examples = format_label_preview([text for (text,) in self._connection.sql(query).fetchall()])
            clauses.append(f"where {self.column_names[index]} is {value!r} (it holds {examples})")
        return InputError(f"{self.name} has no rows {' and '.join(clauses)}; filter by values that occur")

    def _validate_time_zones(self, index: int) -> None:
        """DuckDB guesses what an abbreviation means (BST is Dhaka), which keeps the order only if all rows use it."""
        query = f"SELECT zone{index}, min(rowid) FROM cells WHERE zone{index} IS NOT NULL GROUP BY 1 ORDER BY 2"
        first_rows = dict(self._connection.sql(query).fetchall())
        if len(first_rows) < 2:
            return
        if "" in first_rows:
            row = max(first_rows.pop(""), min(first_rows.values()))
            self._raise_cell_error(row, index, "and only some times have a zone; add one to all, or to none")
        for zone, row in first_rows.items():
            if _ZONE_ABBREVIATION.fullmatch(zone):
                message = f"and the zone {zone} is ambiguous; write its offset, such as +01:00"
                self._raise_cell_error(row, index, message)

    def _resolve_decimal_marks(self, indices: list[int]) -> None:
        """Reject mixed decimal marks, and resolve the ambiguous cells from the unambiguous ones.

        1,234 is a decimal if the table has decimal commas, and an integer if its column has decimal points. The same
        holds for 1.234 with the marks exchanged. In a file with semicolons, any column counts as evidence.
        """
        first_rows: dict[int, dict[int, int]] = {}  # by mark and column index
        for index in indices:
            condition = f"mark{index} > 0 AND value{index} IS NOT NULL"
            query = f"SELECT mark{index}, min(rowid) FROM cells WHERE {condition} GROUP BY 1"
            for mark, row in self._connection.sql(query).fetchall():
                first_rows.setdefault(mark, {})[index] = row
        marks = DECIMAL_COMMA, DECIMAL_POINT
        if all(mark in first_rows for mark in marks):
            first_cells = [min((row, index) for index, row in first_rows[mark].items()) for mark in marks]
            self._raise_cell_error(*max(first_cells), "and other cells use another decimal mark; use one throughout")
        delimiter = self._source.delimiter
        for mark, other_mark in marks, marks[::-1]:
            if mark in first_rows:
                continue  # the ambiguous cells were parsed as decimals, which is right
            ambiguous_mark = mark + AMBIGUOUS_GROUPING_FLAG
            for index, row in first_rows.get(ambiguous_mark, {}).items():
                is_grouping = other_mark in first_rows and (index in first_rows[other_mark] or delimiter == ";")
                if not (is_grouping and delimiter):
                    message = "which could be a decimal or thousands; write it without grouping marks"
                    self._raise_cell_error(row, index, message)
                self._connection.sql(
                    f"UPDATE cells SET value{index} = round(1000 * value{index}) WHERE mark{index} = {ambiguous_mark}"
                )

    def _reject_rows(self, condition: str, index: int, message: str) -> None:
        if (row := self._find_first_row(condition)) is not None:
            self._raise_cell_error(row, index, message)

    def _raise_cell_error(self, row: int, index: int, message: str) -> NoReturn:
        cell = self._fetch_from_source(row, f"c{index}::VARCHAR")
        cell_text = repr(cell[:MAX_CELL_LENGTH_IN_MESSAGE]) if cell and cell.strip() else "empty"
        raise InputError(f"{self.describe_row(row)}: {self.column_names[index]} is {cell_text}, {message}")

    def _find_first_row(self, condition: str) -> int | None:
        return self._fetch_scalar(f"SELECT min(rowid) FROM cells WHERE {condition}")

    def _fetch_scalar(self, query: str) -> Any:
        return self._connection.sql(query).fetchall()[0][0]

    def _fetch_array(self, expression: str) -> Array:
        return self._connection.sql(f"SELECT {expression} AS x FROM cells").fetchnumpy()["x"]

    def _fetch_from_source(self, row: int, expression: str) -> Any:
        """Return `expression` for the unparsed cells of a loaded row. This scans the source again."""
        nonempty_rows = (
            f"SELECT *, row_number() OVER () - 1 AS source_row FROM {self._scan.relation} "
            f"WHERE {self._scan.nonempty_condition}"
        )
        query = f"SELECT {expression} FROM ({nonempty_rows}) WHERE {self._row_condition} LIMIT 1 OFFSET {row}"
        return self._fetch_scalar(query)
