# @package _global_
# nanoGPT's CPU recipe, scored as it is: on disjoint blocks of 64 characters. for_model/ turns off
# GPT-2's biases, as nanoGPT does. With model=llama, it is a usual AdamW recipe for that net.
defaults:
  - override /data: tinyshakespeare
  - override /model: gpt2
  - override /optimizer: adamw
  - override /scheduler: null

model:
  layers: 4
  width: 128
  heads: 4
  context: 64
  dropout: 0.0
optimizer:
  lr: 1.0e-3
  embedding_lr: 1.0e-3
  other_lr: 1.0e-3
  momentum: 0.9
  beta2: 0.99
  epsilon: 1.0e-8
  weight_decay: 0.1
  embedding_weight_decay: 0.1
scheduler: # 100 steps of warm-up, and then a cosine to a tenth of the peak at step 2,000
  _target_: torch.optim.lr_scheduler.SequentialLR
  milestones: [100]
  schedulers:
    - { _target_: torch.optim.lr_scheduler.LinearLR, start_factor: 0.01, total_iters: 100 }
    - { _target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: 1900, eta_min: 1.0e-4 }
batch_size: 12
budget:
  steps: ${unless_timed:2000}
trainer:
  gradient_clip_val: 1.0
validation:
  stride: 64
