"""zlib and gzip from python-isal, which is two to ten times as fast, or the standard ones where it is missing."""

try:
    from isal import igzip as gzip
    from isal import isal_zlib as zlib
except ImportError:
    import gzip  # type: ignore[no-redef]
    import zlib  # type: ignore[no-redef]

__all__ = ["gzip", "zlib"]
