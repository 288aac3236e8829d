"""Run a script or a module on the pretend CUDA device:

python -m tests.gpu.pretend_cuda scripts/train.py --gpu --max-steps 5
"""

import argparse
import runpy
import sys

from tests.gpu.pretend_cuda import shim
from tests.gpu.pretend_cuda.device import device


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.gpu.pretend_cuda", description="Run on a pretend CUDA device.")
    parser.add_argument("--no-triton", action="store_true", help="hide Triton, whose interpreter is very slow")
    parser.add_argument("--largest-allocation", type=int, metavar="BYTES", help="run out of memory above this")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, and not a script")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser.parse_args()


def main():
    options = parse_arguments()
    if reason := shim.missing_requirement():
        sys.exit(f"The pretend CUDA device needs {reason}.")
    shim.load()
    from tests.gpu.pretend_cuda import kernels, runtime  # They import torch, which must come after the shim.

    runtime.install()
    if options.no_triton:
        sys.modules["triton"] = None
    else:
        kernels.install()
    device.largest_allocation = options.largest_allocation
    sys.argv = [options.program, *options.arguments]
    try:
        (runpy.run_module if options.is_module else runpy.run_path)(options.program, run_name="__main__")
    finally:
        counts = ", ".join(f"{name} {count:,}" for name, count in sorted(device.counts.items()))
        print(f"On the pretend CUDA device: {counts or 'nothing'}.", file=sys.stderr)


if __name__ == "__main__":
    main()
