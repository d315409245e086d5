"""What this machine has: GPUs, back ends, TensorRT, a cache folder, and files to read or keep safe.

The builder and the runtime both ask, so it imports neither.
"""
