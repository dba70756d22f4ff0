"""The unlearning methods, written once for both devices.

Each method's `plan` only reads the model. It returns an `Edit`, which the caller applies while no
prediction is running.
"""
