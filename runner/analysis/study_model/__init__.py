"""The model of a study's scores, and the recommendation and the bound that it gives."""
