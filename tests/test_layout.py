"""The five folders install as one package, and serving stays light."""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

ROOT = Path(__file__).parent.parent
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]


def test_kernels_folder_cannot_shadow_hugging_face_kernels():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_the_wheel_holds_every_source_and_data_file_under_one_name(tmp_path):
    expected = set()
    for package, folder in FOLDERS.items():
        copytree(ROOT / folder, tmp_path / folder, ignore=ignore_patterns("__pycache__", *FOLDERS.values()))
        files = (
            file.relative_to(tmp_path / folder) for file in (tmp_path / folder).rglob("*") if file.is_file()
        )
        expected |= {f"{package.replace('.', '/')}/{file}" for file in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", tmp_path], check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected


def test_the_command_line_starts_without_torch_or_a_learning_library():
    heavy = "{'torch', 'gymnasium', 'stable_baselines3', 'fastapi'}"
    script = (
        f"import sys, specrl.cli.main; from specrl import LLM, Policy; print({heavy} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
