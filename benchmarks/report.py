#!/usr/bin/env python3
"""`make bench`: measure both compilers, and write the tables and the chart of docs/performance.md."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from timing import COPY, EAGER, STOCK, speedup

HERE = Path(__file__).parent
PAGE, TIMES = HERE.parent / "docs" / "performance.md", HERE.parent / "build" / "bench"
NATIVE, DEFAULT_TIER = "inductor_npu:native", "inductor_npu:auto"
OURS = {"dvm": "`dvm`", NATIVE: "`inductor_npu`"}
PEERS = {
    EAGER: "eager",
    STOCK: "Inductor",
    f"{STOCK}:frozen": "Inductor, frozen",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
BACKENDS = ("dvm", "inductor_npu")
FEATURES = torch.cpu.get_capabilities()

# A script and its arguments.
RUNS = {
    "peers": ["peers.py"],
    "finetune": ["finetune.py"],
    "peak": ["peak.py"],
    "cold": ["speed.py", "cold", *BACKENDS],
    "small": ["speed.py", "kernels", *OURS, "--size", "small"],
    "medium": ["speed.py", "kernels", *OURS, DEFAULT_TIER],
    "large": ["speed.py", "kernels", *OURS, COPY, "--size", "large", "--rounds", "9"],
    "huge-pages": ["speed.py", "kernels", *OURS, "--size", "large", "--rounds", "9"],
    "bfloat16": ["speed.py", "kernels", *OURS, "--dtype", "bfloat16"],
    "dynamic": ["speed.py", "kernels", *OURS, "--dynamic"],
    "layouts": ["speed.py", "layouts", *OURS],
    "models": ["speed.py", "models", *OURS],
    "training": ["speed.py", "models", *OURS, "--train"],
}
if FEATURES.get("avx512_bf16") or FEATURES.get("bf16"):
    RUNS |= {f"{name}-bfloat16": [*RUNS[name], "--dtype", "bfloat16"] for name in ("peers", "finetune")}
KERNEL_RUNS = ("small", "medium", "large", "bfloat16", "dynamic")


def measure(name):
    script, *arguments = RUNS[name]
    environment = {"THP_MEM_ALLOC_ENABLE": "1"} if name == "huge-pages" else {}
    print(f"\n{name}", flush=True)
    command = [sys.executable, HERE / script, *arguments, "--json", TIMES / f"{name}.json"]
    if subprocess.run(command, env=os.environ | {"INDUCTOR_NPU_TIER": "auto"} | environment).returncode:
        sys.exit(f"the run {name!r} failed, and {PAGE.name} is unchanged")


def line(cells):
    return f"| {' | '.join(cells)} |"


def table(header, rows):
    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def ratio_table(columns, *, mean=True):
    """A column is its title, and then the rows, the contender and the rival of its speedups."""
    values = [{name: speedup(times, *pair) for name, times in rows.items()} for _, rows, *pair in columns]
    lines = [[name, *(f"{column[name]:.2f}" for column in values)] for name in values[0]]
    means = [f"**{statistics.geometric_mean(column.values()):.2f}**" for column in values]
    return table(["", *(title for title, *_ in columns)], lines + [["**geometric mean**", *means]] * mean)


def against_both(rows, backends=OURS):
    return [
        (f"{title} against {name}", rows, backend, rival)
        for backend, title in zip(backends, OURS.values(), strict=True)
        for rival, name in ((STOCK, "Inductor"), (EAGER, "eager"))
    ]


def mean_speedup(rows, contender, rival):
    return f"{statistics.geometric_mean(speedup(times, contender, rival) for times in rows.values()):.2f}"


def kernel_table(runs, backend):
    against_eager = ["the same, against eager", *(mean_speedup(runs[n], backend, EAGER) for n in KERNEL_RUNS)]
    columns = [(name, runs[name], backend, STOCK) for name in KERNEL_RUNS]
    return f"{ratio_table(columns)}\n{line(against_eager)}"


def peer_tables(rows):
    """Ours against the fastest peer of each row, and then `dvm` against each peer."""
    for times in rows.values():
        times["fastest"] = times[
            min(PEERS.keys() & times.keys(), key=lambda peer: speedup(times, "dvm", peer))
        ]
    fastest = [
        (f"`{backend}`{title}", rows, backend + variant, "fastest")
        for variant, title in (("", ""), (":frozen", ", frozen"))
        for backend in BACKENDS
    ]
    present = [peer for peer in PEERS if all(peer in times for times in rows.values())]
    each = [(PEERS[peer], rows, "dvm", peer) for peer in present]
    return (
        f"Against the fastest peer of each row:\n\n{ratio_table(fastest)}\n\n"
        f"`dvm`, not frozen, against each peer:\n\n{ratio_table(each)}"
    )


def whole_model_tables(runs):
    steps = {
        title: runs[name]["DistilBERT"]
        for name, title in (("finetune", "float32"), ("finetune-bfloat16", "bfloat16 autocast"))
        if name in runs
    }
    shares = (f"{speedup(runs['peak'], name, 'peak'):.0%}" for name in (*BACKENDS, EAGER))
    halves = runs.get("peers-bfloat16")
    return {
        "peers": peer_tables(runs["peers"]),
        "peers-bfloat16": peer_tables(halves) if halves else "This processor has no bfloat16 instructions.",
        "finetune": ratio_table(against_both(steps, BACKENDS), mean=False),
        "peak": table(["`dvm`", "`inductor_npu`", "eager"], [list(shares)]),
    }


def tables(runs):
    cold, names = runs["cold"], {STOCK: "stock Inductor", "aot_eager": "tracing alone (`aot_eager`)"}
    first_calls = [
        [
            names.get(name, f"`{name}`"),
            f"{took:.1f}",
            f"{cold[STOCK] / took:.1f}x",
            f"{took / cold['aot_eager']:.2f}x",
        ]
        for name, took in cold.items()
    ]
    large = [
        (f"{title} against {name}", runs[run], backend, rival)
        for backend, title in OURS.items()
        for run, rival, name in (("huge-pages", STOCK, "Inductor with huge pages"), ("large", COPY, "a copy"))
    ]
    models = {
        f"{name}, {phase}": times
        for run, phase in (("models", "inference"), ("training", "training"))
        for name, times in runs[run].items()
    }
    means = [
        line(
            [
                f"**geometric mean, {phase}**",
                *(f"**{mean_speedup(*c[1:])}**" for c in against_both(runs[run])),
            ]
        )
        for run, phase in (("models", "inference"), ("training", "training"))
    ]
    return {
        "cold": table(["", "Seconds", "Sooner than Inductor", "Cost of tracing"], first_calls),
        "dvm": kernel_table(runs, "dvm"),
        "inductor_npu": kernel_table(runs, NATIVE),
        "tier": f"Once warm, the default tier runs the medium kernels at "
        f"{mean_speedup(runs['medium'], DEFAULT_TIER, NATIVE)} times the native tier's speed.",
        "large": ratio_table(large),
        "layouts": ratio_table(against_both(runs["layouts"])),
        "models": "\n".join([ratio_table(against_both(models), mean=False), *means]),
    }


def draw_chart(runs):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    figure, panels = pyplot.subplots(1, 3, figsize=(9, 4), sharey=True, layout="constrained")
    contenders = {"dvm": "#0072b2", NATIVE: "#009e73", EAGER: "#bbbbbb"}
    for panel, size in zip(panels, ("small", "medium", "large"), strict=True):
        rows = runs[size]
        for place, (contender, colour) in enumerate(contenders.items()):
            heights = [row + (place - 1) * 0.27 for row in range(len(rows))]
            ratios = [speedup(times, contender) for times in rows.values()]
            panel.barh(heights, ratios, 0.27, color=colour, label=contender.partition(":")[0])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(
            title=size, xlabel="speed (stock Inductor = 1)", yticks=range(len(rows)), yticklabels=list(rows)
        )
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=RUNS, default=RUNS, help="take the others from build/bench"
    )
    TIMES.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().only:
        measure(name)
    if missing := [name for name in RUNS if not (TIMES / f"{name}.json").exists()]:
        sys.exit(f"{PAGE.name} is unchanged, since these have not been measured: {' '.join(missing)}")
    runs = {name: json.loads((TIMES / f"{name}.json").read_text()) for name in RUNS}
    page = PAGE.read_text()
    for name, text in (whole_model_tables(runs) | tables(runs)).items():
        page, found = re.subn(
            rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\2", page, flags=re.DOTALL
        )
        assert found == 1, f"{PAGE.name} has no place for {name!r}"
    PAGE.write_text(page)
    draw_chart(runs)


if __name__ == "__main__":
    main()
