"""Writing a split's arrays from many tasks, which may run on different machines.

An NFS client writes whole pages, so two machines that write adjacent bytes can undo each other's work. A task
therefore writes only the pages that lie wholly within its rows, and leaves its two ends in the working folder.
One last task writes all those ends, and the headers.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, as_bytes, npy_header, save_array, write_at
from dlrm_pipeline.base.files import start_writeback
from dlrm_pipeline.columns.schema import ArraySpec
from dlrm_pipeline.storage.split import CHECKSUMS_FILE

# The largest page size in common use.
PAGE_BYTES = 1 << 16


@dataclass(frozen=True)
class ArrayWriter:
    arrays: dict[str, ArraySpec]
    rows: int
    folder: Path
    """The split's folder."""
    work: Path

    def write_rows(self, first_row: int, arrays: Arrays) -> None:
        for name, array in arrays.items():
            data, offset = as_bytes(array), len(self._header(name)) + first_row * array[:1].nbytes
            head = min(-offset % PAGE_BYTES, len(data))
            tail = head + (len(data) - head) // PAGE_BYTES * PAGE_BYTES
            if head < tail:
                write_at(self.folder / f"{name}.npy", offset + head, [data[head:tail]])
                start_writeback(self.folder / f"{name}.npy")
            for start, stop in ((0, head), (tail, len(data))):
                if start < stop:
                    write_at(self._ends / f"{name}-{offset + start}", 0, [data[start:stop]])

    def prepare(self) -> None:
        self.folder.mkdir(exist_ok=True)
        self._ends.mkdir(exist_ok=True)

    def finish(self, checksums: list[list[int]]) -> None:
        """Task: complete the files, once all rows are written."""
        for name in self.arrays:
            write_at(self.folder / f"{name}.npy", 0, [np.frombuffer(self._header(name), np.uint8)])
        for end in self._ends.iterdir():
            name, _, offset = end.name.rpartition("-")
            write_at(self.folder / f"{name}.npy", int(offset), [np.fromfile(end, np.uint8)])
        save_array(self.folder / CHECKSUMS_FILE, np.array(checksums, np.uint32).reshape(-1, len(self.arrays)))

    @property
    def _ends(self) -> Path:
        return self.work / f"ends-{self.folder.name}"

    def _header(self, name: str) -> bytes:
        spec = self.arrays[name]
        return npy_header(spec.dtype, (self.rows, *spec.row_shape))
