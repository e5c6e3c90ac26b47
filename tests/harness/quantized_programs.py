"""Random dequantizations, most of them close to a real format, and some slightly off.

The compiler follows each weight back to its bits, so one that it misreads gives a wrong result. Scales are
powers of two and activations are small whole numbers, which makes every order of summation give the same
bits.
"""

import math

import torch

from .contraction_programs import ContractionProgram

_ZERO_POINTS = [torch.int8, torch.int64, torch.float32]
_WORDS = [torch.uint8] * 3 + [torch.int8, torch.int16, torch.int32]


class _Writer:
    def __init__(self, rng):
        self.rng, self.program = rng, ContractionProgram()
        self.generator = torch.Generator().manual_seed(rng.randrange(2**31))

    def chance(self, percent):
        return self.rng.randrange(100) < percent

    def integers(self, shape, low, high, dtype):
        return torch.randint(low, high + 1, shape, generator=self.generator).to(dtype)

    def stored(self, tensor):
        if tensor.dim() == 2 and self.chance(15):
            tensor = tensor.t().contiguous().t()
        self.program.weights[name := f"w{len(self.program.weights)}"] = tensor
        return f"model.{name}"

    def nibble(self, words, dtype, at):
        bits = torch.iinfo(dtype).bits
        masked = f"({words} >> {4 * at} & {self.rng.choice([15] * 20 + [7, 14])})"
        return self.rng.choice([masked] * 6 + [f"({words} >> {4 * at})"] * (4 * at + 4 == bits) * 3)

    def codes(self, n, k):
        """Returns the source of a matrix with a row for each output."""
        if self.chance(25):
            dtype = self.rng.choice([torch.int8, torch.uint8])
            return self.stored(self.integers((n, k), 0, 255, dtype))
        dtype = self.rng.choice(_WORDS)
        count, limits = torch.iinfo(dtype).bits // 4, torch.iinfo(dtype)
        packs_outputs = n % count == 0 and self.chance(15)
        rows, length = (k, n) if packs_outputs else (n, k)
        words = self.stored(self.integers((rows, length // count), limits.min, limits.max, dtype))
        span = self.rng.choice(
            [s for s in (1, 1, 2, 4, 8, 16, 16, 32, length // count) if length // count % s == 0]
        )
        words = f"{words}.unflatten(1, (-1, 1, {span}))"
        order = self.rng.choice(
            [range(count)] * 4 + [range(count)[::-1], self.rng.choices(range(count), k=count)]
        )
        parts = [self.nibble(words, dtype, at) for at in order]
        if self.chance(15):
            parts = [f"({words} << {limits.bits - 4 - 4 * at} >> {limits.bits - 4})" for at in order]
        elif self.chance(15):
            parts = [f"({part}.to(torch.int8) - {self.rng.choice([8] * 9 + [7])})" for part in parts]
        joined = f"torch.cat([{', '.join(parts)}], 2)"
        if self.chance(15):
            joined = f"(({words} >> torch.arange(0, {limits.bits}, 4)[:, None]).to(torch.uint8) & 15)"
        return f"{joined}.flatten(1)" + ".t()" * packs_outputs

    def shuffled(self, matrix):
        inner, outer = self.rng.choices([2, 4, 8], k=2)
        if self.chance(12):
            first = self.rng.choice([1, 2])
            return f"{matrix}.unflatten(1, (-1, {inner}, {outer})).transpose({first}, 3).flatten(1)"
        return f"{matrix}.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)" if self.chance(4) else matrix

    def spread(self, n, k, group, make):
        """Factors for each weight."""
        group = self.rng.choice([group] * 12 + [k, 32])
        kind = self.rng.choice(["repeated"] * 4 + ["expanded", "transposed", "tiled", "looked up", "one"])
        if kind == "one":
            return self.stored(make(self.rng.choice([(), (1,), (n, 1), (1, k)])))
        if kind == "transposed":
            return f"{self.stored(make((k // group, n)))}.repeat_interleave({group}, 0).t()"
        factors = self.stored(make((n, k // group)))
        if kind == "looked up":
            self.index = getattr(self, "index", None) or self.stored(
                self.integers((k,), -1, 0, torch.int32) if self.chance(30) else torch.arange(k).flip(0) // k
            )
            return f"{factors}[:, {self.index}]"
        if kind == "tiled":
            return f"{factors}[:, None].expand(-1, {group}, -1).flatten(1)"
        expanded = f"{factors}[..., None].expand(-1, -1, {group}).flatten(1)"
        return expanded if kind == "expanded" else f"{factors}.repeat_interleave({group}, 1)"

    def weights(self, n, k):
        group, weights = (
            self.rng.choice([g for g in (16, 32, 32, 32, 64, k) if k % g == 0]),
            self.shuffled(self.codes(n, k)),
        )

        def whole(dtype):
            return lambda shape: self.integers(shape, 0, 15, dtype)

        def scales(shape):
            return (2.0 ** self.integers(shape, -1, 1, torch.float32)).to(
                self.rng.choice([torch.float32, torch.float16])
            )

        if self.chance(15):  # in integers, where it may wrap around
            weights = f"({weights} - {self.rng.choice([8, self.spread(n, k, group, whole(torch.int8))])})"
        weights += self.rng.choice([".float()"] * 4 + [".half()", ".bfloat16()", ".int()"])
        steps = [
            (40, lambda: f"- {self.rng.choice([8, 8, 7, 7.5, -2])}"),
            (
                30,
                lambda: f"- {self.spread(n, k, group, whole(self.rng.choice(_ZERO_POINTS)))}",
            ),
            (90, lambda: f"* {self.spread(n, k, group, scales)}"),
            (20, lambda: f"{self.rng.choice('+-')} {self.spread(n, k, group, whole(torch.float32))}"),
        ]
        for percent, step in self.rng.sample(steps, 4) if self.chance(10) else steps:
            weights = f"({weights} {step()})" if self.chance(percent) else weights
        return self.shuffled(weights + ".bfloat16()" * self.chance(8) + ".float()")


def random_quantized_program(rng):
    writer = _Writer(rng)
    program, n, k = writer.program, rng.choice([2, 8, 24, 40]), rng.choice([64, 128, 192])
    program.is_frozen, program.is_dynamic, program.is_at_end = map(writer.chance, (25, 10, 70))
    rows = rng.choice([(1,), (2,), (5,), (2, 10)])
    program.inputs["x"] = writer.integers((math.prod(rows), k), -2, 2, torch.float32).view(*rows, k)
    x = "x.transpose(0, 1)" if len(rows) > 1 and writer.chance(50) else "x"
    program.lines = [f"return F.linear({x}, {writer.weights(n, k)})"]
    return program
