"""The best rate and score of a run that is longer or larger than any that was trained."""
