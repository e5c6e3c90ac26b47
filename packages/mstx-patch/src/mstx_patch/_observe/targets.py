"""Which functions make which ranges, by module. Names that a version lacks are skipped."""

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
# torch.save and torch.serialization.save are one function until some tool replaces either.
SAVES = {
    "torch": ["save"],
    "torch.serialization": ["save"],
    "torch.jit": ["save"],
    "torch.distributed.checkpoint.state_dict_saver": ["save", "async_save", "save_state_dict"],
    "safetensors.torch": ["save", "save_file", "save_model"],
    "torch_npu.utils.serialization": ["save_async"],
    # These write several files for one checkpoint.
    "transformers.trainer": ["Trainer._save_checkpoint", "Trainer.save_model"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "accelerate.accelerator": ["Accelerator.save_state", "Accelerator.save_model"],
    **{f"{package}.trainer.trainer": ["Trainer.save_checkpoint"] for package in _LIGHTNINGS},
}
LOADS = {
    "torch": ["load"],
    "torch.serialization": ["load"],
    "torch.jit": ["load"],
    "torch.distributed.checkpoint.state_dict_loader": ["load", "load_state_dict"],
    "safetensors.torch": ["load", "load_file", "load_model"],
    "torch_npu.utils.serialization": ["load"],
    "transformers.trainer": ["Trainer._load_from_checkpoint", "Trainer._load_best_model"],
    "accelerate.accelerator": ["Accelerator.load_state"],
}
EVALUATIONS = {
    "transformers.trainer": ["Trainer.evaluate", "Trainer.predict"],
    **{f"{package}.loops.evaluation_loop": ["_EvaluationLoop.run"] for package in _LIGHTNINGS},
}
# These save or load for their own ends: to unpickle a tensor, or as the threads of one distributed save.
NOT_CHECKPOINTS = {
    "torch.storage": ["_load_from_bytes"],
    "torch.distributed.checkpoint.filesystem": ["_write_files_from_queue"],
}
COLLECTIVES = {
    "all_reduce": ["all_reduce", "all_reduce_coalesced"],
    "all_gather": [
        "all_gather",
        "all_gather_coalesced",
        "all_gather_into_tensor",
        "all_gather_object",
        "all_gather_single",
    ],
    "reduce_scatter": ["reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"],
    "all_to_all": ["all_to_all", "all_to_all_single"],
    "broadcast": ["broadcast", "broadcast_object_list"],
    "reduce": ["reduce"],
    "gather": ["gather", "gather_object"],
    "scatter": ["scatter", "scatter_object_list"],
    "send": ["send", "isend", "send_object_list"],
    "recv": ["recv", "irecv", "recv_object_list"],
    "batch_isend_irecv": ["batch_isend_irecv"],
    "barrier": ["barrier", "monitored_barrier"],
}
