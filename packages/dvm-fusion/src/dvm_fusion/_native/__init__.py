"""The VM's C++ sources. The wheel carries them because inductor-npu compiles against the headers."""
