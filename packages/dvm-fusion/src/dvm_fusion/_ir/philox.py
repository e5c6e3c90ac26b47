"""The counter-based generator of the kernels. _native/handlers/random.cpp is its fast twin."""

import torch


def philox(key: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    """32 bits of Philox4x32-10 for each position. 64 positions in a row share 16 counters, word by word."""
    low = 0xFFFFFFFF
    counter = (position >> 2 & 2**62 - 16) | (position & 15)
    words = [counter & low, counter >> 32, counter * 0, counter * 0]
    for turn in range(10):
        first, second = (key + turn * 0x9E3779B9) & low, ((key >> 32) + turn * 0xBB67AE85) & low
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [(b >> 32 & low) ^ words[1] ^ first, b & low, (a >> 32 & low) ^ words[3] ^ second, a & low]
    is_odd, is_late = position & 16 != 0, position & 32 != 0
    return words[3].where(is_odd, words[2]).where(is_late, words[1].where(is_odd, words[0])).int()
