"""Building and loading shim.cpp. torch looks for CUDA once, so nothing here may import it."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
TORCH = Path(find_spec("torch").origin).parent
COMPILER = os.environ.get("CXX", "c++")


def missing_requirement():
    if sys.platform != "linux":
        return "Linux"
    if (TORCH / "lib/libtorch_cuda.so").exists():
        return "a CPU build of torch"
    return None if shutil.which(COMPILER) else "a C++ compiler"


def load():
    """The library is built once for each source and each torch, and kept with Python's own compiled files."""
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {version('torch')}".encode()).hexdigest()
    library = SOURCE.parent / "__pycache__" / f"shim-{digest[:16]}.so"
    if not library.exists():
        _build(library)
    ctypes.CDLL(library)


def _build(library):
    library.parent.mkdir(exist_ok=True)
    partial = library.with_suffix(f".{os.getpid()}")  # Another process may be building it too.
    compiling = ["-std=c++20", "-fPIC", f"-I{TORCH}/include"]
    linking = ["-shared", f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run([COMPILER, *compiling, SOURCE, *linking, "-o", partial], check=True)
    partial.replace(library)
