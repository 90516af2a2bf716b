"""The code in the documentation's pages."""

import re
import shlex

from tests.support.server import ROOT

DOCS = ROOT / "docs"
ADDRESS = "http://127.0.0.1:8000"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def run_code(code, replacements):
    """Return the names that the code defines."""
    for old, new in replacements.items():
        code = code.replace(old, str(new))
    exec(compile(code, "<page>", "exec"), names := {})
    return names


def run_page(page, replacements):
    return run_code("\n".join(blocks(page, "python")), replacements)


def arguments(page, command, which=0):
    """The words after `command`, on the page's first shell line that starts with it, or on a later one."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    line = [line for line in lines if line.startswith(f"{command} ")][which]
    return shlex.split(line.removeprefix(command), comments=True)
