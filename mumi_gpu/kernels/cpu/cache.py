"""Keep compiled kernels on disk, also where Numba's own cache would not.

Numba raises at import if none of its folders is writable, and passes over one that it can only
read, as in an image that was compiled ahead. It also misses a change in a function that a kernel
calls from another file.
"""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

from numba.core import caching, config


@functools.cache
def _stamp(source: str) -> bytes:
    files = [Path(source), *sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _cache_type(numbas_locator: Any) -> type:
    class Locator(numbas_locator):
        @classmethod
        def from_function(cls, function: Any, source: str) -> Any:
            return cls(function, source)

        def get_source_stamp(self) -> bytes:
            return _stamp(self._py_file)

    class Implementation(caching.CompileResultCacheImpl):
        _locator_classes = [Locator]  # noqa: RUF012

    class Cache(caching.FunctionCache):
        _impl_class = Implementation

    return Cache


_GIVEN, _IN_PACKAGE, _IN_HOME = map(_cache_type, caching.CacheImpl._locator_classes[:3])


class KernelCache(caching.NullCache):
    """Reads from any of Numba's folders, and writes to the first that allows it, if one does."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @functools.cached_property
    def _caches(self) -> list[Any]:
        kinds = [_GIVEN] if vars(config)["CACHE_DIR"] else [_IN_PACKAGE, _IN_HOME]
        return [kind(self._function) for kind in kinds]

    def load_overload(self, signature: Any, context: Any) -> Any:
        for cache in self._caches:
            with contextlib.suppress(OSError):
                if (found := cache.load_overload(signature, context)) is not None:
                    return found
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for cache in self._caches:
            with contextlib.suppress(OSError):
                cache.save_overload(signature, compiled)
                return
