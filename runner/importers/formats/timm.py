"""The logs of timm's train.py."""

from runner.importers.csv_log import CsvLog

_LOG = CsvLog("timm", "summary.csv", ("epoch",), config_file="args.yaml")
is_log, read = _LOG.is_log, _LOG.read
