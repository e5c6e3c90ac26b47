"""Running the examples of a page. `page` is a path in the repository, or `path#Heading` for one section."""

import os
import re
import subprocess
import sysconfig

from .processes import REPOSITORY, run_python


def code_blocks(page, language):
    path, _, heading = str(page).partition("#")
    text = (REPOSITORY / path).read_text()
    if heading:
        (text,) = [part for part in re.split(r"(?m)^## ", text) if part.startswith(f"{heading}\n")]
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks, f"{page} has no {language} examples"
    return blocks


def run_examples(page, folder):
    """All Python blocks of the page, in order, as one script."""
    script = folder / "examples.py"
    script.write_text("\n".join(code_blocks(page, "python")))
    return run_python(script, cwd=folder, env={"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")})


def run_commands(page, folder):
    """All shell blocks of the page but for `pip install`, in order, as if `folder` were a clone.

    Each line must succeed, unless it ends in the comment `# exits with N`.
    """
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    script = re.sub(r"(?m)^pip install .*", "", "".join(code_blocks(page, "sh")))
    script = re.sub(
        r"(?m)^(.*?) +# exits with (\d+)$", r"status=0; \1 || status=$?; [ $status = \2 ]", script
    )
    environment = os.environ | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "OMP_NUM_THREADS": "1",
        # torchrun's ranks meet on the loopback address, at a free port.
        "PET_STANDALONE": "1",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def wording(text):
    """For comparing a page's sample output with the real one, whose figures and layout vary."""
    return " ".join(re.sub(r"[\d.]+", "", text).split())
