"""Typed keys, and the `_target_`s that take them. Nothing here imports torch."""
