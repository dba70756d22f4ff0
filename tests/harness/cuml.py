"""Make the stand-in for cuML importable under its name, with a multi-GPU forest's refusals."""

import importlib.machinery
import sys
from types import SimpleNamespace

import numpy as np

from bench.cuml_like import RandomForestClassifier, RandomForestRegressor

from . import cupy


class DaskRandomForestClassifier(SimpleNamespace):
    def fit(self, X, y):
        if self.bootstrap and getattr(self, "class_weight", None) is not None:
            raise NotImplementedError("Weighted bootstrapping is not yet supported")
        if len(getattr(X, "chunks", (0, [0]))[1]) > 1:
            raise ValueError("Input array must be chunked along axis 0")
        if y.dtype.kind not in "iuf":
            raise ValueError(f"Unsupported dtype {y.dtype}")
        # It pairs the blocks in order, and can join only arrays and cuDF's frames.
        blocks = [[block.compute() for block in np.ravel(part.to_delayed())] for part in (X, y)]
        for rows, labels in zip(*blocks, strict=True):
            if not isinstance(rows, np.ndarray) or len(rows) != len(labels):
                raise ValueError("Input validation failed on another worker")
        kind = RandomForestRegressor if self.split_criterion == "mse" else RandomForestClassifier
        self.combined = kind(**vars(self)).fit(*map(np.concatenate, blocks))
        return self

    def get_combined_model(self):
        return self.combined


class Importer:
    """Put this first in ``sys.meta_path``. Like cuML's, an import takes CuPy's pool away."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] == "cuml":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if module.__name__ == "cuml" and sys.modules.get("cupy") is cupy:
            cupy.cuda.set_allocator(cupy.unpooled_malloc)
        distributed = "dask" in module.__name__
        module.RandomForestClassifier = (
            DaskRandomForestClassifier if distributed else RandomForestClassifier
        )
        module.RandomForestRegressor = (
            DaskRandomForestClassifier if distributed else RandomForestRegressor
        )
