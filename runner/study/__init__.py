"""Chooses the next runs from the results so far. It knows nothing of torch, Hydra or folders.

Inside it, a lower score is better, and a run that diverged or failed scores infinity.
"""
