"""Installs onnxfit outside the checkout, from a wheel and from a git URL, and runs the main job with each.

python tools/check_install.py [PYTHON ...]
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def check(python: str, folder: Path) -> None:
    def run(*command: str | Path) -> str:
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(python, "-m", "venv", "env")
    own, script = folder / "env/bin/python", folder / "env/bin/onnxfit"
    pip = [own, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    run("git", "clone", "--quiet", ROOT, "clone")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", "wheels", "./clone")
    for source in (next((folder / "wheels").glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(*pip, "install", "--no-compile", source)
        run(own, ROOT / "examples/make_model.py", "model.onnx")
        shown = run(script, "optimize", "model.onnx", "out.onnx", "--target", "qnn", "--report", "report.html")
        if "Verified" not in shown or "<svg" not in (folder / "report.html").read_text(encoding="utf-8"):
            sys.exit(f"the install from {source} gave:\n{shown}")
        version = run(own, "-m", "onnxfit", "--version").strip()
        print(f"{version} works on {run(own, '--version').strip()}, from {Path(source).name}")
        run(*pip, "uninstall", "--yes", "onnxfit")


if __name__ == "__main__":
    for interpreter in sys.argv[1:] or [sys.executable]:
        with tempfile.TemporaryDirectory() as scratch:
            check(interpreter, Path(scratch))
