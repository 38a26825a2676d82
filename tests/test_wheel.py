"""What an installation gets."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import vprof

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_the_whole_package_and_the_licence_and_no_more(tmp_path):
    for folder in ("vprof", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    package = {str(path.relative_to(tmp_path)) for path in (tmp_path / "vprof").rglob("*") if path.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        names = set(wheel.namelist())
    about = f"vprof-{vprof.__version__}.dist-info/"
    assert {name for name in names if not name.startswith(about)} == package
    assert {"vprof/py.typed", f"{about}licenses/LICENSE"} <= names
