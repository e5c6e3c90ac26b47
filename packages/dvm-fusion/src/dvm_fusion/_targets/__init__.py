"""Who runs a group: the VM on the host, or torch_npu's DVM on Ascend."""
