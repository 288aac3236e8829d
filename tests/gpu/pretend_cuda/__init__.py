"""A pretend CUDA device, on which a CPU build of torch runs the whole CUDA path. It is no GPU.

Its tensors say `cuda:0` and hold real values, and it raises where CUDA would. It shows nothing of streams, pinned
memory, the allocator, NCCL or speed. It changes torch for good, so it needs a process of its own: see `__main__.py`.

- `device.py` has its settings and its counts, which are what a test uses.
- `tensors.py` runs each operation on the CPU, once `rules.py` has allowed it.
- `graphs.py` captures and replays, and `kernels.py` launches Triton's kernels in its interpreter.
- `runtime.py` stands in for `torch.cuda`, and `shim.py` builds the little C++ that torch's core needs.
"""
