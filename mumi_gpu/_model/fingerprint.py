"""Name a model's state, without a pass over the model for each request.

Each engine says what goes into its fingerprint. Rows count only through a sum over all that the
model lists, never one by one.
"""

import hashlib

import numpy as np


def hashed(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(np.ascontiguousarray(part).data if is_array else repr(part).encode())
    return digest.hexdigest()
