"""From a resolved mapping to a checked, typed job. Nothing here imports torch."""
