"""Running the Python examples of a page."""

import re

from .processes import REPOSITORY, run_python


def run_examples(page, folder):
    """All blocks of the page, in order, as one script."""
    blocks = re.findall(r"^```python\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks, f"{page} has no examples"
    script = folder / "examples.py"
    script.write_text("\n".join(blocks))
    return run_python(script, cwd=folder, env={"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")})
