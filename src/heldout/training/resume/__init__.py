"""Exact resuming from a checkpoint. No other package touches the internals of Lightning's loops.

callbacks/checkpoints.py saves last.ckpt. `heldout train resume=true` then takes these steps:

1. config/saved.py starts from the run's config.yaml, and same_job.py refuses what cannot change.
2. jobs/neural.py passes last.ckpt to `Trainer.fit`. checkpoint_io.py reads it, and migrations.py
   upgrades an older format.
3. Lightning restores the weights, the optimizer and the callbacks.
4. state.py restores what Lightning forgets, and sets its loops to the last whole optimizer step
   (loop_progress.py). recurrent_state.py restores an LSTM's hidden state.
5. Batches and dropout masks follow from the seed and the step, so no random state is needed.
"""
