import json

import pytest

from lastgood.cli.main import main


class Scan:
    """The JSON of one scan. `bad` and `healthy` give each tensor's counts of NaN and Inf."""

    def __init__(self, code, document):
        self.code = code
        self.checkpoints = document["checkpoints"]
        self.folders = document["folders"]
        self.newest = self.folders[0]["newest_finite"] if self.folders else None
        self.cause = next((c["cause"] for c in self.checkpoints if c["cause"]), None)
        self.bad, self.healthy = (
            {t["name"]: (t["nan_count"], t["inf_count"]) for c in self.checkpoints for t in c[key]}
            for key in ("bad", "healthy")
        )


@pytest.fixture
def scan(capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main(["scan", "--json", *map(str, arguments)])
        printed = capsys.readouterr()
        assert printed.err == ""
        return Scan(code, json.loads(printed.out))

    return run
