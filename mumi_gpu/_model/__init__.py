"""What a fitted estimator knows, and the terms in which requests are made of it."""

from mumi_gpu._model.model import Model

__all__ = ["Model"]
