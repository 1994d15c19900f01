"""Installs lastgood outside of the checkout, and runs the examples on that copy."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support import ROOT

SOURCES = ("wheel", "git URL")
_END = "=== end of example ==="
_RUNNER = f"""
import runpy, sys
sys.path.insert(0, "examples")
for name in sys.argv[1:]:
    sys.argv = [f"examples/{{name}}.py"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    print({_END!r})
"""


class Install:
    """A new environment in `folder`. It borrows the frameworks from this one, but not lastgood."""

    def __init__(self, folder, source):
        self.folder = folder
        venv.create(folder / "env", symlinks=True)
        self.python = folder / "env" / "bin" / "python"
        (site,) = folder.glob("env/lib/python*/site-packages")
        (site / "frameworks.pth").write_text(sysconfig.get_path("purelib"))
        shutil.copytree(ROOT / "examples", folder / "examples")

        offline = ["--no-deps", "--no-index", "--no-build-isolation"]
        if source == "wheel":
            self._call(sys.executable, "-m", "pip", "wheel", *offline, ROOT)
            (package,) = folder.glob("*.whl")
        else:
            package = f"git+{self._repository().as_uri()}"
        self._call(self.python, "-m", "pip", "install", "--ignore-installed", *offline, package)
        self.location = Path(
            self._call(self.python, "-c", "import lastgood; print(lastgood.__path__[0])").strip()
        )

    def run_examples(self, *names):
        """What each one prints. They share a process, since importing is most of their time."""
        printed = self._call(self.python, "-c", _RUNNER, *names)
        return dict(zip(names, printed.split(_END)[:-1], strict=True))

    def _repository(self):
        """The working tree as a commit, whether or not the checkout has one for it."""
        git = ["git", "--git-dir", self.folder / "lastgood.git", "--work-tree", ROOT]
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        self._call("git", "init", "--bare", "lastgood.git")
        self._call(*git, "add", "--all")
        self._call(*git, *author, "commit", "--no-gpg-sign", "--message", "Snapshot")
        return self.folder / "lastgood.git"

    def _call(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout
