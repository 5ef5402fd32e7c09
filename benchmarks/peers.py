"""A benchmark's peer runs in an environment of its own, so that its licence and its pins stay out of FedPAC's.

The first use installs it from PyPI under build/peers/NAME, or under $FEDPAC_PEERS/NAME.
"""

import json
import os
import subprocess
import venv
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Peer:
    """`packages` are installed with their dependencies, and then `bare_packages` without theirs."""

    name: str
    packages: tuple[str, ...]
    bare_packages: tuple[str, ...] = ()

    @property
    def home(self) -> Path:
        return Path(os.environ.get("FEDPAC_PEERS") or HERE.parent / "build" / "peers").resolve() / self.name

    def install(self) -> Path:
        """Returns the environment's Python. It is made anew when the packages have changed."""
        python, ready = self.home / "bin" / "python", self.home / ".ready"
        wanted = json.dumps([self.packages, self.bare_packages])
        if not ready.exists() or ready.read_text() != wanted:
            venv.create(self.home, clear=True, symlinks=True, with_pip=True)
            for flags, packages in (((), self.packages), (("--no-deps",), self.bare_packages)):
                if packages:
                    command = [python, "-m", "pip", "install", "--quiet", *flags, *packages]
                    subprocess.run(command, env=_environment(), check=True)
            ready.write_text(wanted)
        return python

    def run(self, script: str, job: object) -> object:
        """Run a script of this folder. It reads `job` as JSON on stdin, and its last line is its answer as JSON."""
        done = subprocess.run(
            [self.install(), HERE / script],
            input=json.dumps(job),
            stdout=subprocess.PIPE,
            text=True,
            env=_environment(),
            check=True,
        )
        return json.loads(done.stdout.splitlines()[-1])


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
