csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: null # the run folder
  name: csv
  version: ""
