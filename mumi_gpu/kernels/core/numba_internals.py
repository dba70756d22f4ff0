"""All that touches Numba's private interfaces, which may change with any release of Numba.

`pyproject.toml` therefore has an upper bound on its version. To raise that, check this module.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, cgutils, config
from numba.core.compiler_lock import global_compiler_lock


@functools.cache
def _stamp(source: str) -> bytes:
    """Hash a file together with all those whose compiled functions it may call."""
    core = Path(__file__).parent
    files = [Path(source), *sorted(core.glob("*.py")), *sorted(core.parent.glob("cpu/**/*.py"))]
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
    """Reads from any of Numba's folders, and writes to the first that allows it, if one does.

    Numba's own cache raises at import if none of its folders is writable, and passes over one that
    it can only read, as in an image that was compiled ahead. It also misses a change in a function
    that a kernel calls from another file.
    """

    def __init__(self, function: Any) -> None:
        self._function = function

    @functools.cached_property
    def _caches(self) -> list[Any]:
        kinds = [_GIVEN] if vars(config)["CACHE_DIR"] else [_IN_PACKAGE, _IN_HOME]
        return [kind(self._function) for kind in kinds]

    def load_overload(self, signature: Any, context: Any) -> Any:
        for cache in self._caches:
            try:
                if (found := cache.load_overload(signature, context)) is not None:
                    return found
            except Exception:
                # The files are pickles, so one that is cut short or outdated can raise anything.
                with contextlib.suppress(OSError):
                    cache.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for cache in self._caches:
            with contextlib.suppress(Exception):  # as above, since it reads the index first
                cache.save_overload(signature, compiled)
                return


# A child that was forked during another thread's compiling would find this lock held for good.
# Hooks run in reverse order, so this one follows those of the models, which compile under theirs.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def compiler(allocates: bool, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that compiles a function, and keeps the machine code on disk."""
    if not allocates:
        options["_nrt"] = False

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
        dispatcher._cache = KernelCache(function)
        return cast(Callable[..., Any], dispatcher)

    return decorate


# The rest is for intrinsics, which emit LLVM code through a `context` and a `builder`.


def data_of(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """Return the pointer of an intrinsic's argument that is an array or None."""
    if kind == numba.types.none:
        return None
    return context.make_array(kind)(context, builder, array).data


def item_pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    view = context.make_array(kind)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, kind, view, [index])


def variable(builder: Any, value: Any) -> Any:
    """Return a pointer to a local variable, which is given this value here."""
    return cgutils.alloca_once_value(builder, value)


@contextlib.contextmanager
def loop(builder: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """Emit the body once for each index of ``range(0, stop, step)``, which this yields."""
    with cgutils.for_range_slice(builder, stop.type(0), stop, stop.type(step)) as (index, _):
        yield index


def declare(builder: Any, name: str, kind: Any) -> Any:
    """Return the LLVM function of this name and type."""
    return cgutils.get_or_insert_function(builder.module, kind, name)


def cpu_has(context: Any, feature: str) -> bool:
    """Say whether the CPU for which Numba compiles has a feature, by LLVM's name for it."""
    _, _, features = context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")
