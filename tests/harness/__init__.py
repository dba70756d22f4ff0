"""Run the real CUDA source and launch code without a GPU.

`emulator` compiles kernels for the CPU. `cupy`, `cuml` and `cudf` are strict stand-ins for those
packages, with the behaviour that their sources show.
"""
