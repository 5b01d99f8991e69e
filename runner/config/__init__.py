"""From words on a command line to checked, typed settings. Nothing here imports torch."""
