"""The wheel, an uninstalled source tree, and the script that creates the virtual environment."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from mvdet import __version__

ROOT = Path(__file__).parents[2]

FAKE_PYTHON = """#!/bin/sh
case "$*" in
  *version_info*) echo {version} ;;
  "-m venv ."|*"install --quiet uv") exit 1 ;;
  "-m venv "*) mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; touch "$3/pyvenv.cfg" ;;
  "-m pip install"*) echo "{version} $*" >> installs.log ;;
esac
"""
BROKEN_SHIM = "#!/bin/sh\nexit 127\n"


def test_requires_python_admits_the_pinned_version():
    specifier = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    assert (ROOT / ".python-version").read_text().strip() in specifier


def test_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(tmp_path / f"mvdet-{__version__}-py3-none-any.whl") as wheel:
        wheel.extractall(tmp_path)
    assert (tmp_path / "mvdet/feature_maps/statistics/dino/model.safetensors").is_file()
    code = (
        "from mvdet.commands import launch, main; print(launch.CONFIGS); "
        "main.main(['train', 'experiment=liebelt2008', '--cfg', 'job'])"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(str(tmp_path))
    assert "name: surf" in result.stdout


def test_version_needs_no_package_metadata():
    command = [sys.executable, "-S", "-m", "mvdet", "--version"]  # -S hides site-packages
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == __version__


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """A checkout on a machine whose `python3` is 3.15, and whose first `python3.14` is a broken pyenv shim."""
    if not shutil.which("bash"):
        pytest.skip("needs bash")
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    os.utime(tmp_path / "pyproject.toml", (0, 0))
    write_executable(tmp_path / "shims/python3.14", BROKEN_SHIM)
    write_executable(tmp_path / "bin/python3", FAKE_PYTHON.format(version="3.15"))
    for tool in ("bash", "cp", "dirname", "mkdir", "mktemp", "rm", "touch"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return tmp_path


def run_setup(checkout):
    environment = {"PATH": f"{checkout}/shims:{checkout}/bin", "HOME": str(checkout)}
    command = [checkout / "scripts/setup-venv", ".venv", "3.14", "dev"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("interpreter", ["bin/python3.14", ".pyenv/versions/3.14.8/bin/python", "download/python"])
def test_setup_finds_the_interpreter_and_replaces_a_venv_of_another_version(checkout, interpreter):
    write_executable(checkout / interpreter, FAKE_PYTHON.format(version="3.14"))
    if interpreter.startswith("download"):
        write_executable(checkout / "bin/uv", f'#!/bin/sh\n[ "$1" != venv ] || {interpreter} -m venv .venv\n')
    write_executable(checkout / ".venv/bin/python", FAKE_PYTHON.format(version="3.15"))
    (checkout / ".venv/pyvenv.cfg").touch()
    (checkout / ".venv/installed-dev").touch()
    for _ in range(2):
        assert run_setup(checkout).returncode == 0
    assert (checkout / "installs.log").read_text() == "3.14 -m pip install --quiet --editable .[dev]\n"


def test_setup_names_the_version_to_install(checkout):
    result = run_setup(checkout)
    assert result.returncode == 1
    assert "Python 3.14 is required" in result.stderr
