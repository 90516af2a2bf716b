"""A Python for 64-bit Arm, run by QEMU. It needs Debian's packages qemu-user-static and mmdebstrap, and root."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.server import ROOT

_HOME = Path(sys.prefix) / "arm"
_TORCH = "torch==2.10.0"  # Later builds for Arm need CUDA's libraries.


def can_emulate():
    return all(map(shutil.which, ("qemu-aarch64-static", "mmdebstrap")))


def emulated_python():
    """The command. The first call installs it."""
    system, packages = _HOME / "system", _HOME / "packages"
    if not (installed := _HOME / "installed").exists():
        shutil.rmtree(_HOME, ignore_errors=True)
        _HOME.mkdir()
        debian = ["--variant=extract", "--arch=arm64", "--include=python3,libstdc++6,libgomp1", "bookworm", system]
        subprocess.run(["mmdebstrap", "--quiet", *debian], check=True)
        needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        needed = [_TORCH if entry.startswith("torch") else entry for entry in needed]
        platforms = [f"--platform=manylinux{kind}_aarch64" for kind in ("2014", *(f"_2_{n}" for n in range(17, 37)))]
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--python-version=3.11"]
        # pip would pick torch's dependencies for this processor, and not for Arm.
        others = [entry for entry in needed if entry != _TORCH] + ["fsspec", "networkx", "sympy"]
        for wanted in (others, ["--no-deps", _TORCH]):
            subprocess.run([*install, *platforms, f"--target={packages}", *wanted], check=True)
        installed.touch()
    variables = ["-E", f"PYTHONPATH={packages}", "-E", f"PYTHONHOME={system / 'usr'}"]
    return ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", system, *variables, system / "usr/bin/python3.11"]
