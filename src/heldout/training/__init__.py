"""Training with Lightning. Start with module.py, datamodule.py and train.py."""
