"""The built-in data sets: a file for each `data=` option, and the readers that they share."""
