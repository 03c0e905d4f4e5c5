"""Private DuckDB connections, and SQL quoting."""

import glob
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grapery.core.errors import InputError
from grapery.core.jit import THREAD_COUNT

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MAX_CAUSE_LENGTH = 300
_MAX_SHARED_SECONDS = 0.1  # after longer work the database is closed, since its allocator retains the peak memory


@cache
def _open_database(thread_count: int) -> DuckDBPyConnection:
    """Return the process's in-memory database. Opening one takes 25 ms, which is more than reading a small table."""
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "enable_external_file_cache": False,  # a file can be rewritten within the resolution of its timestamp
        "temp_directory": "",
        "threads": thread_count,
    }
    return duckdb.connect(config=config)


if hasattr(os, "register_at_fork"):  # a child would inherit the database without its threads
    os.register_at_fork(before=_open_database.cache_clear)


@contextmanager
def connect() -> Iterator[DuckDBPyConnection]:
    """Yield a connection that installs no extension, writes no temporary file and can be interrupted.

    Connections share a database, so the tables and types that they create must be TEMP.
    """
    import duckdb

    start_time = time.monotonic()
    with _open_database(THREAD_COUNT).cursor() as connection:
        try:
            connection.execute("SET enable_progress_bar = false")  # on by default in notebooks and under `python -c`
            yield connection
        except (duckdb.InterruptException, RuntimeError) as error:
            if isinstance(error, RuntimeError) and str(error) != "Query interrupted":
                raise
            connection.interrupt()  # or closing would wait for the query's other threads
            raise KeyboardInterrupt from None  # DuckDB discards the exception that the signal handler raised
        except duckdb.Error:
            _open_database.cache_clear()  # some errors invalidate the database
            raise
        finally:
            if time.monotonic() - start_time > _MAX_SHARED_SECONDS:
                _open_database.cache_clear()


@contextmanager
def open_read_connection(table_name: str) -> Iterator[DuckDBPyConnection]:
    """Yield a connection whose errors become an `InputError` that names the table."""
    import duckdb

    try:
        with connect() as connection:
            yield connection
    except duckdb.Error as error:
        first_paragraph = str(error).split("Possible")[0].split("\n\n")[0]  # the rest suggests DuckDB's options
        cause = " ".join(first_paragraph.split())[:_MAX_CAUSE_LENGTH]
        raise InputError(
            f"{table_name} cannot be read ({cause}); check that it is complete, and UTF-8 CSV or Parquet"
        ) from None


def quote_literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_path(path: Path) -> str:
    """Return a glob pattern, as an SQL literal, that matches only `path`."""
    path = path.resolve()
    if os.sep == "/" and "\\" in str(path):  # DuckDB splits a pattern at a backslash, and has no escape for it
        link = Path(_create_link_directory().name, uuid.uuid4().hex)
        link.symlink_to(path)
        path = link
    return quote_literal(glob.escape(str(path)))


@cache
def _create_link_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a private directory that is removed when the process exits."""
    return tempfile.TemporaryDirectory(prefix="grapery-")
