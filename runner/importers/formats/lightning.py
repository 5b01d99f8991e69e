"""The logs of Lightning's CSVLogger."""

from runner.importers.csv_log import CsvLog

_LOG = CsvLog("Lightning", "metrics.csv", ("step", "epoch"), config_file="hparams.yaml")
is_log, read = _LOG.is_log, _LOG.read
