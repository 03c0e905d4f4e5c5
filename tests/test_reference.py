"""The reference lists every public name, and each thing that it lists has a docstring of its own."""

import inspect
import re
import tomllib
from operator import attrgetter
from pathlib import Path

import grapery as gy

ROOT = Path(__file__).parents[1]
ENTRY = re.compile(r"^\.\. auto\w+:: (?:grapery\.)?(\w+).*(?:\n +:members:(.*(?:\n {6}.*)*))?", re.MULTILINE)
LISTED = {
    name: re.findall(r"\w+", members)
    for name, members in ENTRY.findall((ROOT / "docs/reference.md").read_text("utf-8"))
}


def has_docstring(name):
    text = inspect.getdoc(attrgetter(name)(gy)) if "." in name else getattr(gy, name).__doc__
    return bool(text) and not re.fullmatch(rf"{name}\(.*\)", text)  # a dataclass without one is given its signature


def test_every_public_name_is_listed():
    assert set(LISTED) == set(gy.__all__)


def test_all_that_is_listed_has_a_docstring():
    members = [f"{name}.{member}" for name in LISTED for member in LISTED[name]]
    assert [name for name in [*LISTED, *members] if not has_docstring(name)] == []


def test_one_version_is_stated():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"] == gy.__version__
