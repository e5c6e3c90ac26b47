"""The Ascend target: tensor graph -> kernels of torch_npu's DVM, with torch views between them."""
