"""DVM_FUSION_CHECK: each kernel is held to ATen, and a wrong one is written out as a test."""
