"""Run the real CUDA source and launch code without a GPU.

`emulator` compiles a kernel for the CPU, and `cupy` is a strict stand-in for the package.
"""
