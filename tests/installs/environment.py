"""A new virtual environment that has only torch, outside the checkout."""

import subprocess
import sys
import venv
from pathlib import Path


class Environment:
    def __init__(self, folder, torch_folder, variables):
        self.folder, self.scripts = folder, folder / "venv" / "bin"
        self._variables = variables | {
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "INDUCTOR_NPU_CACHE_DIR": str(folder / "kernels"),
        }
        venv.create(folder / "venv", symlinks=True)
        site = self.run("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
        Path(site, "torch.pth").write_text(str(torch_folder))

    def run(self, program, *args, **variables):
        """One of the environment's programs. It must succeed; returns what it printed."""
        done = subprocess.run(
            [self.scripts / program, *map(str, args)],
            cwd=self.folder,
            env=self._variables | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def pip(self, *args):
        """From outside, so that pip itself is not in the environment."""
        return self.run(sys.executable, "-m", "pip", "--python", self.scripts / "python", *args)
