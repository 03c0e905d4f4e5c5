"""DuckDB's defaults for threads, globs, identifiers and signals do not reach the user."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import grapery as gy
from grapery.io.tables import sql
from grapery.io.tables.writer import write_table

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file names and timers")


def test_connection_uses_thread_limit_and_no_progress_bar(monkeypatch):
    monkeypatch.setattr(sql, "THREAD_COUNT", 3)
    with sql.connect() as connection:
        query = "SELECT current_setting('threads'), current_setting('enable_progress_bar')"
        assert connection.sql(query).fetchall() == [(3, False)]


@posix
@pytest.mark.parametrize("extension", ["csv", "csv.gz", "parquet"])
def test_glob_characters_and_backslashes_in_file_names_are_literal(tmp_path, extension):
    paths = [tmp_path / f"{stem}.{extension}" for stem in ("a\\b[1]", "a/b[1]", "a/b1", "a\\b*", "a/b*")]
    for index, path in enumerate(paths):
        write_table({"state": [0], "value": [index]}, path)
    assert [gy.load_values(path)[0] for path in paths] == list(range(len(paths)))


@pytest.mark.parametrize("file_name", ["table.csv", "table.csv.gz", "table.parquet"])
@pytest.mark.parametrize("row_count", [0, 2])
def test_column_names_are_written_unchanged(tmp_path, file_name, row_count):
    names = ["k", "K", "é" * 100 + "x", "é" * 100 + "X", 'a "b", c\'s']
    write_table({name: [index] * row_count for index, name in enumerate(names)}, path := tmp_path / file_name)
    frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, skip_blank_lines=False)
    assert list(frame.columns) == names
    assert frame.to_numpy().tolist() == [list(range(len(names)))] * row_count


def test_lines_beyond_default_csv_field_limit_are_read(tmp_path):
    (path := tmp_path / "values.csv").write_text(f"state,value,note\n0,1,{'x' * 200_000}\n1,?,\n")
    with pytest.raises(gy.InputError, match=r"line 3: value is '\?'"):
        gy.load_values(path)


@posix
def test_interrupted_query_raises_keyboard_interrupt():
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), sql.connect() as connection:
            connection.execute("SET threads = 1")
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            connection.execute("CREATE TABLE total AS SELECT sum(hash(range)) FROM range(1000000000)")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def write_and_load_reward(path, reward):
    row = {"state": "a", "action": "b", "next_state": "a", "probability": 1, "reward": reward}
    pd.DataFrame([row]).to_parquet(path)
    os.utime(path, (0, 0))
    return gy.load(path, 0.5).rewards.item()


def test_rewritten_file_with_unchanged_timestamp_is_read_again(tmp_path):
    assert [write_and_load_reward(tmp_path / "model.parquet", reward) for reward in range(3)] == [0, 1, 2]


def test_concurrent_reads_do_not_share_tables(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        rewards = pool.map(lambda reward: write_and_load_reward(tmp_path / f"{reward}.parquet", reward), range(24))
    assert list(rewards) == list(range(24))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_reads_a_table_after_its_parent(tmp_path):
    assert write_and_load_reward(tmp_path / "parent.parquet", 1) == 1
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(write_and_load_reward, (tmp_path / "child.parquet", 2)).get(60) == 2
