"""The package as users get it: a wheel built from the sdist, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("engine", "server", "tokenization")


def run(*command, **options):
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


def test_the_wheel_is_whole_and_works_beside_a_users_own_engine_py(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for name in ("logitd", *FOLDERS):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run("-m", "build", "--no-isolation", source)
    run("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "-t", site, *source.glob("dist/*.whl"))
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"logitd", "bin"}

    work.mkdir()
    for name in FOLDERS:
        assert files(site / "logitd" / name) == files(ROOT / name)
        (work / f"{name}.py").write_text("raise SystemExit('this file belongs to the user')")
    outside = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert "--max-model-len" in run(site / "bin" / "logitd", "serve", "--help", **outside)
    code = "from logitd import LLM; import logitd.server.app as app; print(app.__file__)"
    assert run("-c", code, **outside).strip() == str(site / "logitd" / "server" / "app.py")
