"""The settings under which AOTAutograd's backward computes eager's gradients."""

from typing import Any

from torch import fx

from ..._ir.sizes import may_overlap
from ..._torch import autograd_settings, hint, is_strided, tree_leaves


def gradients_as_in_eager(module: fx.GraphModule) -> Any:
    """A context manager to run AOTAutograd in."""
    settings: dict[str, Any] = {}
    # By default the backward is traced under the forward's autocast, even where the forward had switched that
    # off. Eager runs it under whatever surrounds `backward()`, which is normally none.
    if autograd_settings().backward_pass_autocast == "same_as_forward":
        settings["backward_pass_autocast"] = "off"
    # By default a result's gradient is copied into that result's strides, where the elements of an `unfold`
    # collide.
    results = tree_leaves(
        [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    )
    if any(
        is_strided(x) and x.requires_grad and may_overlap([*map(hint, x.shape)], [*map(hint, x.stride())])
        for x in results
    ):
        settings["guess_tangent_strides_as_outputs"] = False
    return autograd_settings().patch(settings)
