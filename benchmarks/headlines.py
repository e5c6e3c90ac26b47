"""The README's table of figures, from the tables of docs/performance.md. `make bench` writes both."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
MEAN = "geometric mean"


def place_pattern(place):
    return rf"(?s)(<!-- {place} -->\n)(.*?)(<!-- end -->)"


def fill(page, place, text):
    filled, found = re.subn(
        place_pattern(place), lambda match: f"{match[1]}{text}\n{match[3]}", page.read_text()
    )
    assert found == 1, f"{page.name} has no place for {place!r}"
    page.write_text(filled)


def section(place):
    return re.search(place_pattern(place), PAGE.read_text())[2]


def figure(place, row, column):
    """The number in that row and column, in whichever of the place's tables has them."""
    for text in section(place).split("\n\n"):
        header, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in text.splitlines())
        for cells in rows:
            if cells[0] == row and column in header:
                return float(cells[header.index(column)].removesuffix("x"))
    raise KeyError(f"{place} has no figure for {row!r} and {column!r}")


def figures_of(backend):
    """For each row of the README: its title, its rival, the place that it follows from, and its text."""
    name = f"`{backend}`"
    against_inductor = f"{name} against Inductor"

    def models(place):
        return f"{figure(place, MEAN, name):.2f}x, frozen {figure(place, MEAN, f'{name}, frozen'):.2f}x"

    stock = "; ".join(f"{figure('peers', MEAN, rival):.2f}x" for rival in ("Inductor", "eager"))
    plain, frozen = (
        figure("convnets", MEAN, each) for each in ("Against the faster runtime", "The same, frozen")
    )
    convnets = f"{plain:.2f}x, frozen {frozen:.2f}x"
    token = f"{figure('decode', f'float32, {name}', 'llama.cpp'):.1f}x"
    quantized = ", ".join(
        f"{figure('quantized-decode', f'SmolLM2-135M, {dtype}', 'Against llama.cpp'):.1f}x"
        for dtype in ("int8", "int4")
    )
    traced, saved = (
        figure("restart", f"{name}, {way}", "From the loaded model")
        for way in ("tracing", "from a saved file")
    )
    kernels = ", ".join(f"{figure(backend, MEAN, size):.1f}x" for size in ("small", "medium", "large"))
    return [
        ("Whole models, ten cases", "the faster of OpenVINO and ONNX Runtime", "peers", models("peers")),
        ("", "stock Inductor; eager", "peers", stock * (backend == "dvm")),
        ("Six more convolutional nets", "the faster of those", "convnets", convnets * (backend == "dvm")),
        ("The ten cases in bfloat16", "OpenVINO", "peers-bfloat16", models("peers-bfloat16")),
        ("A token of SmolLM2-135M", "llama.cpp", "decode", token),
        ("The same in int8, int4", "llama.cpp", "quantized-decode", quantized * (backend == "dvm")),
        ("Its first token after `aot_compile`", "tracing", "restart", f"{traced / saved:.0f}x sooner"),
        (
            "A step of fine-tuning DistilBERT",
            "stock Inductor",
            "finetune",
            f"{figure('finetune', 'DistilBERT', against_inductor):.2f}x",
        ),
        (
            "First call of a GPT-2",
            "stock Inductor",
            "cold",
            f"{figure('cold', name, 'Sooner than Inductor'):.1f}x sooner",
        ),
        (
            "Random chains of cheap ops",
            "stock Inductor",
            "chains",
            f"{figure('chains', MEAN, against_inductor):.2f}x",
        ),
        ("Kernels: small, medium, large", "stock Inductor", backend, kernels),
    ]


def processor_of(place):
    return re.search(r"Measured on (.*) with (.*)\.", section(place)).expand(r"\1, \2")


def headlines():
    lines = ["| | Against | `dvm` | `inductor_npu` | Processor |", "|---|---|---|---|---|"]
    for (title, rival, place, ours), (*_, theirs) in zip(
        figures_of("dvm"), figures_of("inductor_npu"), strict=True
    ):
        lines.append(f"| {title} | {rival} | {ours} | {theirs} | {processor_of(place)} |")
    fused, compiled = (figure("short-jobs", MEAN, f"`{way}` against eager") for way in ("fuse", "dvm"))
    jobs = f"`fuse` {fused:.2f}x, compiled {compiled:.2f}x"
    lines.insert(2, f"| Five short jobs, waits included | eager | {jobs} |  | {processor_of('short-jobs')} |")
    return "\n".join(lines)


if __name__ == "__main__":
    fill(README, "headlines", headlines())
