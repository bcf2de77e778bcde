wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: null # the run folder
  project: heldout
  name: null # the run folder
  offline: false
