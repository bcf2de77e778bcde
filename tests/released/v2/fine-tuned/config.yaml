data:
  name: custom
  path: prose.txt
  validation: null
  test: null
  split:
  - 0.8
  - 0.1
  - 0.1
  split_by: contiguous
  separator: null
  column: null
  encoding: null
  dataset: null
  configuration: null
  revision: null
  shuffle: false
  delimiter: null
  header_row: null
  sheet: null
tokenizer:
  kind: pretrained
  min_count: 1
  vocab_size: null
  name: tiny-gpt2
model:
  _target_: heldout.nets.pretrained.Pretrained
  context: 16
  start_id: 0
  start_every_window: false
  config: '{"architectures": ["GPT2LMHeadModel"], "output_hidden_states": false, "return_dict":
    true, "dtype": "float32", "chunk_size_feed_forward": 0, "is_encoder_decoder":
    false, "id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"LABEL_0": 0,
    "LABEL_1": 1}, "problem_type": null, "vocab_size": 280, "n_positions": 16, "n_embd":
    8, "n_layer": 1, "n_head": 2, "n_inner": null, "activation_function": "gelu_new",
    "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "layer_norm_epsilon":
    1e-05, "initializer_range": 0.3, "summary_type": "cls_index", "summary_use_proj":
    true, "summary_activation": null, "summary_proj_to_labels": true, "summary_first_dropout":
    0.1, "scale_attn_weights": true, "use_cache": true, "bos_token_id": 0, "eos_token_id":
    0, "pad_token_id": null, "scale_attn_by_inverse_layer_idx": false, "reorder_and_upcast_attn":
    false, "add_cross_attention": false, "tie_word_embeddings": true, "model_type":
    "gpt2", "output_attentions": false}'
optimizer:
  kind: adamw
  lr: 0.01
  embedding_lr: 0.01
  other_lr: 0.01
  momentum: 0.9
  beta2: 0.99
  epsilon: 1.0e-08
  weight_decay: 0.01
  embedding_weight_decay: 0.01
  warmup_steps: 10
  decay_share: 0.7
  average: 0.0
  activation_penalty: 0.0
  temporal_penalty: 0.0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  max_epochs: null
  max_steps: 6
  val_check_interval: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  enable_progress_bar: true
  detect_anomaly: false
  profiler: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  check_val_every_n_epoch: null
  log_every_n_steps: null
  deterministic: null
  fast_dev_run: null
budget:
  epochs: 2
  steps: 4500
  minutes: null
  ends: null
  by_steps: false
validation:
  window: null
  stride: null
  max_tokens: 1000000
early_stopping:
  patience: null
  min_delta: 0.0
batch_size: 8
seed: 0
out: fine-tuned
resume: false
init_from: hf:tiny-gpt2
trust_code: false
compile: false
checkpoint_seconds: 60
sample_tokens: 5
scheduler:
  kind: linear
callbacks: {}
logger: null
