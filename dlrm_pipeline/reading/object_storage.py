"""Objects in S3 and Google Cloud Storage, listed and read through fsspec."""

import io
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from dlrm_pipeline.errors import PipelineError, import_extra
from dlrm_pipeline.reading.input_file import InputFile

PACKAGES = {"s3": "s3fs", "gs": "gcsfs"}
RETRY_SECONDS = (0.2, 1.0, 3.0, 8.0)
# A reader that wants only a header gets little more. One that reads on gets larger and larger ranges.
_FIRST_RANGE, _LARGEST_RANGE = 1 << 18, 16 << 20
_CREDENTIALS = "Check your credentials, or for a public bucket set FSSPEC_S3_ANON=true or FSSPEC_GS_TOKEN=anon"
Result = TypeVar("Result")


def find_objects(scheme: str, pattern: str) -> dict[str, dict[str, InputFile]]:
    """For each object or folder that `pattern` matches, its files by their paths below it. An object's path is ""."""
    url = f"{scheme}://{pattern}"

    def find(store: Any) -> dict[str, dict[str, InputFile]]:
        is_glob = any(mark in pattern for mark in "*?[")
        matches = store.glob(pattern, detail=True) if is_glob else {pattern: store.info(pattern)}
        return {
            f"{scheme}://{path.strip('/')}": _files_at(store, scheme, path.strip("/"), details)
            for path, details in matches.items()
        }

    try:
        return _with_retries(url, find)
    except FileNotFoundError:
        return {}


def is_folder(url: str) -> bool:
    """Whether an address is a folder. The answer is no if the credentials may read objects and not list them."""
    try:
        return bool(_with_retries(url, lambda store: store.isdir(url.partition("://")[2])))
    except (FileNotFoundError, PipelineError):
        return False


def _files_at(store: Any, scheme: str, path: str, details: dict[str, Any]) -> dict[str, InputFile]:
    if details["type"] == "file" and not details["name"].endswith("/"):
        return {"": RemoteFile(scheme, path, details)}
    below = {key.lstrip("/"): found for key, found in store.find(path, detail=True).items()}
    # A console marks a folder with an empty object whose name ends in a slash.
    return {
        key.removeprefix(f"{path}/"): RemoteFile(scheme, key, found)
        for key, found in below.items()
        if found["type"] == "file" and key.startswith(f"{path}/") and not key.endswith("/")
    }


def _with_retries(url: str, action: Callable[[Any], Result]) -> Result:
    """Call `action` with the file system. Whatever fails, other than a missing object, becomes a PipelineError."""
    fsspec, scheme, waits = import_extra("fsspec", "cloud"), url.partition(":")[0], iter(RETRY_SECONDS)
    while True:
        try:
            # fsspec keeps an instance for each process. A cached listing would hide a change.
            return action(fsspec.filesystem(scheme, use_listings_cache=False))
        except (FileNotFoundError, PipelineError):
            raise
        except ImportError:
            import_extra(PACKAGES[scheme], "cloud")
            raise
        except Exception as error:  # botocore, aiohttp and gcsfs each have error classes of their own.
            problem = f"Cannot read {url}: {str(error).rstrip('.') or type(error).__name__}."
            if _is_refusal(error):
                raise PipelineError(f"{problem} {_CREDENTIALS}.") from error
            if isinstance(error, ValueError | TypeError) or "ParamValidation" in type(error).__name__:
                raise PipelineError(f"{problem} Check the address.") from error
            if (wait := next(waits, None)) is None:
                tries = len(RETRY_SECONDS) + 1
                raise PipelineError(f"{problem} It failed {tries} times. Check the network, and run again.") from error
            time.sleep(wait)


def _is_refusal(error: Exception) -> bool:
    """gcsfs reports 403 as a plain OSError."""
    return (
        isinstance(error, PermissionError)
        or getattr(error, "code", None) in (401, 403)
        or str(error).startswith("Forbidden")
        or any(word in type(error).__name__ for word in ("Credential", "Token", "Profile"))
    )


def _version(details: dict[str, Any]) -> list[Any]:
    """S3 gives an ETag, and Google a generation."""
    return [details["size"], str(details.get("ETag") or details.get("generation")).strip('"')]


class RemoteFile(InputFile):
    def __init__(self, scheme: str, path: str, details: dict[str, Any]) -> None:
        self.name, self.path, self.size, self.version = f"{scheme}://{path}", path, details["size"], _version(details)

    def identity(self) -> Any:
        return [self.name, *self.version]

    def open(self) -> AbstractContextManager[Any]:
        return io.BufferedReader(_Ranges(self))

    def read_range(self, start: int, stop: int) -> bytes:
        """The object is checked after each range, so that no byte of another version is ever returned."""

        def fetch(store: Any) -> bytes:
            try:
                data = store.cat_file(self.path, start=start, end=stop)
            finally:  # A range past the end of a shorter version fails, and the change is the cause to report.
                if _version(store.info(self.path)) != self.version:
                    raise PipelineError(f"{self.name} changed while it was read. Run again once it is complete.")
            if len(data) != stop - start:
                raise OSError(f"{len(data):,} bytes came in place of {stop - start:,}, so the download was cut")
            return bytes(data)

        try:
            return _with_retries(self.name, fetch)
        except FileNotFoundError as error:
            raise PipelineError(f"{self.name} was deleted while it was read. Run again.") from error


class _Ranges(io.RawIOBase):
    """An object as a stream that holds one range in memory."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position = file, 0
        self.start, self.data = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.file.size}[whence]
        if position < 0:
            raise OSError("it is too short")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.file.size:
            return 0
        if not self.start <= self.position < self.start + len(self.data):
            reads_on = self.position == self.start + len(self.data)
            size = min(max(len(buffer), _FIRST_RANGE, 2 * len(self.data) * reads_on), _LARGEST_RANGE)
            self.start, self.data = self.position, b""
            self.data = self.file.read_range(self.start, min(self.start + size, self.file.size))
        part = memoryview(self.data)[self.position - self.start :][: len(buffer)]
        buffer[: len(part)] = part
        self.position += len(part)
        return len(part)
