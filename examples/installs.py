"""Installs lastgood outside of the checkout, and runs the examples on that copy."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "git URL")


class Install:
    """A new environment in `folder`. It borrows the frameworks from this one, but not lastgood."""

    def __init__(self, folder, source):
        self.folder = folder
        venv.create(folder / "env", symlinks=True)
        self.python = folder / "env" / "bin" / "python"
        (site,) = folder.glob("env/lib/python*/site-packages")
        (site / "frameworks.pth").write_text(sysconfig.get_path("purelib"))
        shutil.copytree(CHECKOUT / "examples", folder / "examples")

        offline = ["--no-deps", "--no-index", "--no-build-isolation"]
        if source == "wheel":
            self._call(sys.executable, "-m", "pip", "wheel", *offline, CHECKOUT)
            (package,) = folder.glob("*.whl")
        else:
            package = f"git+{self._repository().as_uri()}"
        self._call(self.python, "-m", "pip", "install", "--ignore-installed", *offline, package)
        self.location = Path(self.run("-c", "import lastgood; print(lastgood.__path__[0])").strip())

    def run(self, *arguments):
        return self._call(self.python, *arguments)

    def _repository(self):
        """The working tree as a commit, whether or not the checkout has one for it."""
        git = ["git", "--git-dir", self.folder / "lastgood.git", "--work-tree", CHECKOUT]
        author = ["-c", "user.name=demo", "-c", "user.email=demo@example.invalid"]
        self._call("git", "init", "--bare", "lastgood.git")
        self._call(*git, "add", "--all")
        self._call(*git, *author, "commit", "--no-gpg-sign", "--message", "Snapshot")
        return self.folder / "lastgood.git"

    def _call(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout
