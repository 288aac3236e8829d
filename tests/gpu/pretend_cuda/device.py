"""The state of the one pretend device. A test changes its settings with `monkeypatch`, and reads what it did."""

from collections import Counter
from weakref import WeakSet


class Device:
    def __init__(self):
        # These are its settings. The free memory is what it reports, and does not fall as tensors are made.
        self.free_memory = 8 << 30
        self.largest_allocation = None  # A tensor of more bytes raises torch.OutOfMemoryError.

        # These tell what it did. Each Triton kernel's launches are counted under its name.
        self.counts = Counter()
        self.largest_download = 0
        self.live_graphs = WeakSet()

        # These are CUDA's own state.
        self.capturing = None
        self.sync_debug_mode = 0
        self.generator_state = None

    def wait(self, cause):
        """The host waits for the device. CUDA forbids that in a capture, and torch does in its debug mode."""
        self.counts["waits"] += 1
        if self.capturing is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
        if self.sync_debug_mode in ("error", 2):
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")


device = Device()
