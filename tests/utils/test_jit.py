import runpy

import numba
import pytest

from mvdet.utils.jit import compile_cached


@pytest.fixture
def divide(tmp_path, monkeypatch):
    """A function for which all of numba's cache directories are under `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    (tmp_path / "kernel.py").write_text("def divide(a, b):\n    return a / b\n")
    return runpy.run_path(str(tmp_path / "kernel.py"))["divide"]


@pytest.mark.parametrize("is_writable", [True, False])
def test_compile_cached_applies_options_and_caches_only_if_writable(divide, tmp_path, is_writable):
    if not is_writable:
        # A file in place of the directory also stops root, which ignores permissions.
        (tmp_path / "__pycache__").touch()
        (tmp_path / "home").touch()
    kernel = compile_cached(divide, error_model="numpy")
    assert kernel(1.0, 0.0) == float("inf")
    assert any(tmp_path.rglob("*.nbi")) == is_writable
