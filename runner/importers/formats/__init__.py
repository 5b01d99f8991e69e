"""One module for each kind of log. To add a kind, write its module and add its name to FORMATS.

A module has two functions. `is_log(path)` says whether a file is a run's log, and `read(folder)`
returns the folder's `RunLog`, or None. A folder is read by the first module that returns one.
"""

FORMATS = ["wandb", "lightning", "timm", "transformers", "tensorboard"]
