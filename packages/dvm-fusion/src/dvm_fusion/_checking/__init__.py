"""DVM_FUSION_CHECK: each fused group is held to its unfused graph, and a bad one is written out as a test."""
