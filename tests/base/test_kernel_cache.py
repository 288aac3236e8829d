import importlib
import sys

from dlrm_pipeline.jit import compiling as kernel_cache

CALLED = "from dlrm_pipeline.jit.compiling import inline\n@inline\ndef number():\n    return {}\n"
CALLER = """
from dlrm_pipeline.jit.compiling import kernel
from loops.called import number
@kernel
def answer():
    return number()
"""


def test_a_kernel_is_compiled_again_only_when_a_file_that_it_calls_has_changed(tmp_path, monkeypatch):
    (tmp_path / "loops").mkdir()
    (tmp_path / "loops/caller.py").write_text(CALLER)
    monkeypatch.syspath_prepend(tmp_path)

    def as_a_new_process(number):
        """The kernel's result, and whether it came from the cache."""
        (tmp_path / "loops/called.py").write_text(CALLED.format(number))
        kernel_cache._checksum.cache_clear()
        for name in ("loops.caller", "loops.called"):
            sys.modules.pop(name, None)
        answer = importlib.import_module("loops.caller").answer
        return answer(), bool(answer.stats.cache_hits)

    assert [as_a_new_process(number) for number in (1, 1, 20)] == [(1, False), (1, True), (20, False)]
