defaults:
  - _self_
  - tokenizer: char
  - data: tinyshakespeare
  - optimizer: muon
  - scheduler: linear
  - model: transformer
  - trainer: default
  - logger: null
  - experiment: null
  - optional experiment/for_model@_global_: ${experiment}-${model}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# heldout chooses each value that says `auto`, in src/heldout/plan.py. Any other value holds.
format_version: 3
seed: 0
out: null # a new folder under runs/
resume: false
init_from: null
choices_from: null # a run whose automatic choices this one repeats
trust_code: false # lets a stored run or study run code from outside heldout

batch_size: auto # sequences over all ranks; usually 2,048 tokens, in 8 to 32 sequences
lr_scale: auto # multiplies every learning rate; 1, or less for a net that is trained already

# Training ends at the first limit that you set. With none, it usually takes 4 epochs or 4,500 steps.
# trainer.max_epochs or trainer.max_steps takes the place of both budget.epochs and budget.steps.
budget:
  epochs: auto
  steps: auto
  minutes: null # the whole command's time, from which the size of the net follows too

# These hold whichever optimizer is chosen.
optimizer:
  warmup_steps: 10
  decay_share: auto # scheduler=linear falls to zero over this last share of training, usually 0.7
  average: 0.0 # score and save an EMA of the weights with this decay, such as 0.999
  activation_penalty: 0.0
  temporal_penalty: 0.0

callbacks: {} # add one with +callbacks.NAME._target_=CLASS

validation:
  window: null # the model's own
  stride: null
  max_tokens: auto # during training, usually a million; the final result covers the whole split

early_stopping:
  patience: null # validations without a gain
  min_delta: 0.0

checkpoint_seconds: 60
sample_tokens: 300
context_mixing: auto # for --adapt: auto counts a mixture's text when needed, and true saves the counts
compile: auto # on a GPU, if the run is long enough to repay it and a compiler works

hydra:
  # heldout writes the run folder itself, after the settings have been checked.
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: ${first:${out},runs/${now:%Y%m%d-%H%M%S}-sweep}
  callbacks:
    sweep:
      _target_: heldout.cli.sweeps.ReportFailures
  job:
    name: heldout
  help:
    template: |
      usage: heldout train|demo|data [KEY=VALUE ...] [--cfg job] [--multirun] [--config-dir DIR]

        heldout train data=wikitext-2 model=lstm
        heldout train data=custom data.path=my.txt trainer.max_epochs=3
        heldout train logger=csv scheduler=cosine ++trainer.min_epochs=2
        heldout train --multirun seed=0,1,2 model.dropout=0,0.1

      Groups (choose with GROUP=OPTION):

      $APP_CONFIG_GROUPS
      Settings (change with KEY=VALUE; docs/configuration.md explains them):

      $CONFIG
