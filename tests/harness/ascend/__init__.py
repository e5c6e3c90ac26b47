"""A simulated CANN runtime, on which the real torch_npu wheel runs without a card.

`cann` builds the libraries, `eager` computes ATen's ops on the host, and `kernels` computes DVM's.
`graphs` replays both. `stubbed` runs torch_npu's own kernels in place of `eager`'s.
Nothing here says anything about a device's arithmetic or speed.
"""
