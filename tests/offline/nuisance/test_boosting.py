import sys

import pytest

import grapery as gy
from grapery.policies.boosted_trees import import_lightgbm


def test_missing_openmp_runtime_is_reported(tmp_path, monkeypatch):
    (tmp_path / "lightgbm.py").write_text("raise OSError('cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    with pytest.raises(gy.InputError, match=r"OpenMP.*libgomp1"):
        import_lightgbm()
