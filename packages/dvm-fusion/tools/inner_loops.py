"""`make test-loops`: how near each inner loop comes to the peak of its vector pipes, by llvm-mca.

A loop's share is the cycles that its vector arithmetic would take if nothing ever had to wait, divided by the
cycles that llvm-mca simulates for the whole loop. All loads hit L1 in that model. On x86, the estimate is
printed beside a measurement of the same loops, which checks the method.
"""

import argparse
import json
import platform
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FLAGS = runpy.run_path(str(Path(__file__).parents[1] / "src" / "dvm_fusion" / "_native" / "flags.py"))
COMMON = [*FLAGS["FLAGS"], *FLAGS["GCC_TUNING"]["kernels"], f"-I{FLAGS['HEADERS']}"]
# The loops of quantized weights mix instructions that run on different pipes. Their bound catches a spill.
NEEDED = {"blocked": 0.9, "quantized": 0.75}
ARM_MODELS = "tsv110", "neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2"
WITHOUT_BFLOAT16 = "tsv110", "neoverse-n1"
# For each source file in gemm/kernels, each loop's title and a pattern for the name of its function.
LOOPS = {
    "blocked": {
        "float32": "tall_tiles<Float32, Destination, 4>",
        "int8": "tall_tiles<Dot, NoDestination, 4>",
        "bfloat16": "tall_tiles<BFloat16, Destination, 4>",
    },
    "quantized": {
        "int8 weights, 1 row": r"add_band<FloatWeights<Decoder<ByteCodes<signed char>, Unscaled> >, 1>",
        "int8 weights, 8 rows": r"add_band<FloatWeights<Decoder<ByteCodes<signed char>, Unscaled> >, 8>",
        "int4 weights, 1 row": "NibbleGemv::add_band<1, true>",
        "int4 weights, 8 rows": r"add_band<FloatWeights<Decoder<NibbleCodes<unsigned char>, Scaled> >, 8>",
        "float8 weights, 1 row": r"add_band<FloatWeights<Decoder<Float8Codes<4>, Scaled> >, 1>",
    },
}
_MULTIPLY_ADD = re.compile(r"\s(fmla|sdot|bfdot|vfmadd\w+|vpdpbusd|vdpbf16ps|vpmaddwd)\s")
_ARM_ARITHMETIC = re.compile(r"\s+(?!ld|st|mov\b)\w+\s+v\d+\.")


def output(*command: str | Path, text: str | None = None) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def compiled(compiler: Sequence[str], source: Path) -> dict[str, list[str]]:
    """The lines of assembly of each function, by its name without namespaces."""
    text = output(*compiler, *COMMON, "-S", source, "-o-")
    names, bodies = zip(*re.findall(r"^(_Z\S+):\n(.*?)\.cfi_endproc", text, re.M | re.S), strict=True)
    plain = output("c++filt", text="\n".join(names)).replace("dvm::(anonymous namespace)::", "")
    return dict(zip(plain.splitlines(), map(str.splitlines, bodies), strict=True))


def loops_in(lines: list[str]) -> Iterator[list[str]]:
    """The instructions from each label to a later branch back to it."""
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    for at, line in enumerate(lines):
        if line.strip() and labels.get(line.split()[-1], at) < at:
            yield [each for each in lines[labels[line.split()[-1]] : at + 1] if re.match(r"\s+[a-z]", each)]


def inner_loop(functions: dict[str, list[str]], pattern: str) -> list[str]:
    """The loop in which multiply-adds are densest. Functions that were not inlined may hold it."""
    loops = [loop for name, lines in functions.items() if pattern in name for loop in loops_in(lines)]
    return max(loops, key=lambda loop: len(_MULTIPLY_ADD.findall("\n".join(loop))) / len(loop))


def share(mca: str, triple: str, model: str, loop: list[str], arithmetic: list[str]) -> float:
    def simulated(lines: list[str]) -> Any:
        report = output(mca, f"-mtriple={triple}", f"-mcpu={model}", "--json", text="\n".join(lines))
        return json.loads(report)["CodeRegions"][0]

    alone, whole = simulated(arithmetic), simulated(loop)["SummaryView"]
    # The entries that follow those of the last instruction have each pipe's total.
    usage = alone["ResourcePressureView"]["ResourcePressureInfo"]
    busy = [entry["ResourceUsage"] for entry in usage if entry["InstructionIndex"] == len(arithmetic)]
    # The first bound knows that some instructions run on few pipes, and the second that all kinds share them.
    fewest_cycles = max(alone["SummaryView"]["BlockRThroughput"], statistics.mean(busy))
    return float(fewest_cycles * whole["Iterations"] / whole["TotalCycles"])


def arm_table(mca: str) -> dict[str, dict[str, float]]:
    compiler, table = ["aarch64-linux-gnu-g++", "-DDVM_ISA=baseline"], {}
    sources = (FLAGS["HEADERS"] / "gemm" / "kernels" / f"{name}.cpp" for name in LOOPS)
    built = ThreadPoolExecutor().map(lambda source: compiled(compiler, source), sources)
    for functions, patterns in zip(built, LOOPS.values(), strict=True):
        for title, pattern in patterns.items():
            loop = inner_loop(functions, pattern)
            table[title] = {
                model: share(mca, "aarch64", model, loop, list(filter(_ARM_ARITHMETIC.match, loop)))
                for model in ARM_MODELS
                if title != "bfloat16" or model not in WITHOUT_BFLOAT16
            }
    return table


def x86_rows(mca: str) -> Iterator[str]:
    probe = Path(__file__).with_name("inner_loops.cpp")
    for isa, flags in FLAGS["INSTRUCTION_SET_FLAGS"].items():
        compiler = ["c++", *flags, f"-DDVM_ISA={isa}"]
        with tempfile.TemporaryDirectory() as folder:
            output(*compiler, *COMMON, probe, "-o", f"{folder}/probe")
            # An instruction set that this processor lacks ends the probe.
            measured = subprocess.run([f"{folder}/probe"], stdout=subprocess.PIPE, text=True).stdout
        functions = compiled(compiler, probe)
        for row, took in map(str.split, measured.splitlines()):
            loop = inner_loop(functions, f"tall_tiles<{row},")
            estimate = share(mca, "x86_64", "native", loop, list(filter(_MULTIPLY_ADD.search, loop)))
            yield f"| {isa}, {row} | {estimate:.0%} | {float(took):.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="default: %(default)s")
    mca = parser.parse_args().mca
    table = arm_table(mca)
    print(
        "| | " + " | ".join(f"`{model}`" for model in ARM_MODELS) + " |",
        "|---" * (1 + len(ARM_MODELS)) + "|",
        sep="\n",
    )
    for title, shares in table.items():
        print("|", " | ".join([title, *(f"{shares[m]:.0%}" if m in shares else "" for m in ARM_MODELS)]), "|")
    if platform.machine() == "x86_64":
        print("\n| | Estimated | Measured |", "|---|---|---|", *x86_rows(mca), sep="\n")
    for source, needed in NEEDED.items():
        if short := [
            f"{title} on {m}" for title in LOOPS[source] for m, got in table[title].items() if got < needed
        ]:
            sys.exit(f"under {needed:.0%}: {', '.join(short)}")


if __name__ == "__main__":
    main()
