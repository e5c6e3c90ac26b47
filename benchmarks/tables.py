"""The tables and the chart of docs/performance.md, from the times of the runs."""

import statistics

from timing import COPY, EAGER, STOCK, speedup

NATIVE = "inductor_npu:native"
OURS = {"dvm": "`dvm`", NATIVE: "`inductor_npu`"}
PEERS = {
    EAGER: "eager",
    STOCK: "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
BACKENDS = ("dvm", "inductor_npu")
KERNEL_RUNS = ("small", "medium", "large", "bfloat16", "dynamic")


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


def kernel_table(backend, *measured):
    runs = dict(zip(KERNEL_RUNS, measured, strict=True))
    against_eager = ["the same, against eager", *(mean_speedup(runs[n], backend, EAGER) for n in KERNEL_RUNS)]
    columns = [(name, runs[name], backend, STOCK) for name in KERNEL_RUNS]
    return f"{ratio_table(columns)}\n{line(against_eager)}"


def name_the_fastest(rows, ours):
    for times in rows.values():
        times["fastest"] = times[
            min(PEERS.keys() & times.keys(), key=lambda peer: speedup(times, ours, peer))
        ]


def convnets_table(rows):
    name_the_fastest(rows, "dvm")
    columns = {"Against the faster runtime": "dvm", "The same, frozen": "dvm:frozen"}
    against = [(title, rows, ours, "fastest") for title, ours in columns.items()]
    return ratio_table([*against, ("Against eager", rows, "dvm", EAGER)])


def saved_tables(rows):
    models, order = rows["models"], ("saved", "openvino", "onnxruntime")
    name_the_fastest({name: row["times"] for name, row in models.items()}, "saved")
    lines = [
        [
            name,
            f"{speedup(row['times'], 'saved', 'fastest'):.2f}",
            " / ".join(f"{row['first'][who] * 1e3:.0f}" for who in order),
            " / ".join(f"{row['memory'][who]:.0f}" for who in order),
        ]
        for name, row in models.items()
    ]
    tokens = [
        [
            dtype,
            f"{statistics.median(times['saved']) * 1e3:.1f}",
            f"{speedup(times, 'saved', 'llama.cpp'):.2f}",
        ]
        for dtype, times in rows["tokens"].items()
    ]
    first = table(
        ["", "Once warm, against the faster runtime", "To the first answer, ms", "Memory, MB"], lines
    )
    return f"{first}\n\n{table(['SmolLM2-135M', 'A token, ms', 'Against llama.cpp'], tokens)}"


def peer_tables(rows):
    """Ours against the fastest peer of each row, and then `dvm` against each peer."""
    name_the_fastest(rows, "dvm")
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


def decode_table(rows):
    rivals = {"limit": "Share of the limit", "llama.cpp": "llama.cpp", STOCK: "Inductor", EAGER: "eager"}
    lines = [
        [
            f"{dtype}, `{backend}`",
            f"{statistics.median(times[backend]) * 1e3:.1f}",
            *(f"{speedup(times, backend, rival):.2f}" if rival in times else "" for rival in rivals),
        ]
        for dtype, times in rows.items()
        for backend in BACKENDS
    ]
    gains = ", ".join(
        f"{speedup(times, 'two callers', 'dvm'):.2f} in {dtype}" for dtype, times in rows.items()
    )
    callers = f"Under `dvm`, the tokens a second of two callers at once, relative to one caller's: {gains}."
    return f"{table(['', 'Milliseconds', *rivals.values()], lines)}\n\n{callers}"


def quantized_decode_table(rows):
    def cells(times, rivals):
        milliseconds = statistics.median(times["dvm"]) * 1e3
        return f"{milliseconds:.1f}", *(f"{speedup(times, 'dvm', rival):.2f}" for rival in rivals)

    lines = [
        [name, *cells(row["token"], ["llama.cpp", "limit"]), *cells(row["prompt"], ["llama.cpp"])]
        for name, row in rows.items()
    ]
    token = "A token, ms", "Against llama.cpp", "Share of the limit"
    return table(["", *token, "The prompt, ms", "Against llama.cpp's"], lines)


def quantized_table(rows):
    """Each contender's speed against `dvm` in float32, with its error."""
    titles = {"dvm": "`dvm`", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}

    def cell(row, name):
        if name not in row["errors"]:
            return ""
        return f"{speedup(row['times'], name, 'float32'):.2f} ({row['errors'][name]:.1%})"

    def against_peers(times):
        ratios = [speedup(times, "dvm", peer) for peer in list(titles)[1:] if peer in times]
        return f"{min(ratios):.2f}" if ratios else ""

    lines = [
        [name, *(cell(row, x) for x in titles), against_peers(row["times"])] for name, row in rows.items()
    ]
    return table(["", *titles.values(), "`dvm` against the faster"], lines)


def restart_table(rows):
    lines = [[name, f"{times['start']:.1f}", f"{times['model']:.1f}"] for name, times in rows.items()]
    return table(["Seconds", "From the start of the process", "From the loaded model"], lines)


def finetune_table(rows):
    return ratio_table(against_both(rows, BACKENDS), mean=False)


def dropout_table(rows):
    (times,) = rows.values()
    lines = [
        [
            f"`{backend}`{title}",
            *(f"{speedup(times, backend + variant, rival):.2f}" for rival in (STOCK, EAGER)),
        ]
        for backend in BACKENDS
        for variant, title in (("", ""), (":drawing", ", `fallback_random` off"))
    ]
    return table(["", "Against Inductor", "Against eager"], lines)


def peak_table(times):
    shares = [f"{speedup(times, name, 'peak'):.0%}" for name in (*BACKENDS, EAGER)]
    return table(["`dvm`", "`inductor_npu`", "eager"], [shares])


def cold_table(cold):
    names = {STOCK: "stock Inductor", "aot_eager": "tracing alone (`aot_eager`)"}
    lines = [
        [
            names.get(name, f"`{name}`"),
            f"{took:.1f}",
            f"{cold[STOCK] / took:.1f}x",
            f"{took / cold['aot_eager']:.2f}x",
        ]
        for name, took in cold.items()
    ]
    return table(["", "Seconds", "Sooner than Inductor", "Cost of tracing"], lines)


def short_jobs_table(rows):
    def calls_to_overtake(row):
        """From the first run's lead, and what each call of the second run takes off it."""
        lead, gain = row["dvm"][0] - row["fuse"][0], (row["fuse"][1] - row["dvm"][1]) / row["calls"]
        calls = row["calls"] + lead / gain
        return f"{float(f'{calls:.2g}'):,.0f}" if gain > 0 else "never"

    ratios = {job: [row[EAGER][0] / row[way][0] for way in ("fuse", "dvm")] for job, row in rows.items()}
    lines = [
        [
            job,
            f"{row[EAGER][0]:.2f}",
            f"{row['fuse'][0]:.2f}",
            *(f"{r:.2f}" for r in ratios[job]),
            calls_to_overtake(row),
        ]
        for job, row in rows.items()
    ]
    whole_jobs = zip(*(ratios[job] for job, row in rows.items() if row["calls"] > 1), strict=True)
    means = [
        "**geometric mean**",
        "",
        "",
        *(f"**{statistics.geometric_mean(each):.2f}**" for each in whole_jobs),
        "",
    ]
    header = [
        "",
        "Eager, seconds",
        "`fuse`, seconds",
        "`fuse` against eager",
        "`dvm` against eager",
        "Calls until `dvm` is ahead",
    ]
    return table(header, [*lines, means])


def fuse_table(rows):
    return ratio_table(
        [(f"Against {name}", rows, "fuse", rival) for rival, name in ((EAGER, "eager"), ("dvm", "`dvm`"))]
    )


def tuning_table(rows):
    return ratio_table([("Against `dvm`", rows, "inductor_npu:tuned", "dvm")])


def recording_table(rows):
    return table(
        ["Microseconds", "Run in eager", "Recorded"],
        [[name, *(f"{t * 1e6:.1f}" for t in times)] for name, times in rows.items()],
    )


def ascend_host_table(rows):
    def cell(times, way):
        share = f" ({times[way] / times[EAGER]:.2f})" if way != EAGER else ""
        return f"{times[way] * 1e6:,.{int(times[way] < 1e-4)}f}{share}"

    ways = {
        EAGER: "eager",
        "dvm": "`dvm`",
        "reduce-overhead": "under `reduce-overhead`",
        "torch_npu": "torch_npu's `dvm`",
    }
    lines = [
        [name, *(cell(times, way) if way in times else "" for way in ways)] for name, times in rows.items()
    ]
    return table(["Microseconds (share of eager's)", *ways.values()], lines)


def regions_table(rows):
    lines = [[name, f"{first:.1f}", f"{later * 1e3:.0f}"] for name, (first, later) in rows.items()]
    return table(["", "First call, seconds", "Later calls, milliseconds"], lines)


def allocation_table(huge_pages, large):
    rivals = (huge_pages, STOCK, "Inductor with huge pages"), (large, COPY, "a copy")
    return ratio_table(
        [
            (f"{title} against {name}", rows, backend, rival)
            for backend, title in OURS.items()
            for rows, rival, name in rivals
        ]
    )


def models_table(inference, training):
    phases = {"inference": inference, "training": training}
    models = {f"{name}, {phase}": times for phase, rows in phases.items() for name, times in rows.items()}
    means = [
        line([f"**geometric mean, {phase}**", *(f"**{mean_speedup(*c[1:])}**" for c in against_both(rows))])
        for phase, rows in phases.items()
    ]
    return "\n".join([ratio_table(against_both(models), mean=False), *means])


# For each place in the page, what writes it, and from which runs.
def scaling_table(models):
    counts, rows, lines = list(next(iter(models.values()))["predicted"]), [], []
    for name, model in models.items():
        predicted = (f"{gain:.1f} ({gain / int(n):.0%})" for n, gain in model["predicted"].items())
        rows.append([name, *(f"{gain:.2f}" for gain in model["measured"].values()), *predicted])
        lines.append(f"- {name}: " + "; ".join(f"`{step}` {share:.0%}" for step, share in model["losses"]))
    header = ["", *(f"Measured on {n}" for n in model["measured"]), *(f"Predicted for {n}" for n in counts)]
    title = "The steps that lose most on 32 cores, each with the share of the whole time that it loses:"
    return "\n\n".join([table(header, rows), title, "\n".join(lines)])


PLACES = {
    **{name: (peer_tables, [name]) for name in ("peers", "peers-bfloat16")},
    **{name: (finetune_table, [name]) for name in ("finetune", "finetune-bfloat16")},
    "short-jobs": (short_jobs_table, ["short-jobs"]),
    "fuse": (fuse_table, ["fuse"]),
    "recording": (recording_table, ["recording"]),
    "ascend-host": (ascend_host_table, ["ascend-host"]),
    "decode": (decode_table, ["decode"]),
    "convnets": (convnets_table, ["convnets"]),
    "tuning": (tuning_table, ["tuning"]),
    "saved": (saved_tables, ["saved"]),
    "quantized-decode": (quantized_decode_table, ["quantized-decode"]),
    "quantized": (quantized_table, ["quantized"]),
    "restart": (restart_table, ["restart"]),
    "dropout": (dropout_table, ["dropout"]),
    "scaling": (scaling_table, ["scaling"]),
    "peak": (peak_table, ["peak"]),
    "cold": (cold_table, ["cold"]),
    "dvm": (lambda *runs: kernel_table("dvm", *runs), KERNEL_RUNS),
    "inductor_npu": (lambda *runs: kernel_table(NATIVE, *runs), KERNEL_RUNS),
    "large": (allocation_table, ["huge-pages", "large"]),
    **{
        n: (lambda rows: ratio_table(against_both(rows)), [n]) for n in ("chains", "layouts", "moves", "flex")
    },
    "regions": (regions_table, ["regions"]),
    "models": (models_table, ["models", "training"]),
}


def draw_chart(runs, path):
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
    figure.savefig(path, metadata={"Date": None, "Creator": None})
