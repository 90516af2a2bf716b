"""`make lint` holds the layers. This shows that its check can fail."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("module", "line", "broken"),
    [
        ("engine/scores.py", "", None),
        ("engine/scores.py", "def upward():\n    import logitd.frontend.limits", "Imports go down the layers"),
        ("engine/scores.py", "import logitd.tokenization.text", "Imports go down the layers"),
        ("server/settings.py", "if False:\n    import logitd.server.service", "No module is part of a cycle"),
    ],
)
def test_an_import_in_the_wrong_direction_fails_the_check(tmp_path, module, line, broken):
    shutil.copytree(ROOT / "logitd", tmp_path / "logitd", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "logitd" / module).open("a") as file:
        file.write(f"\n{line}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, f"{broken} BROKEN" in run.stdout) == ((1, True) if broken else (0, False)), run.stdout
