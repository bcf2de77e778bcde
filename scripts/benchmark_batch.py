"""Checks the planner's rules for large batches on a CPU, as docs/gpus.md describes.

Each BATCHxSTEPS trains a tiny transformer on WikiText-2's characters, with so many tokens in a
step, once for each factor on the learning rates. It prints the validation losses. Run it with
.venv/bin/python.
"""

import argparse
import logging
import warnings

import lightning

import heldout

CONTEXT, VALIDATION_TOKENS = 32, 100_000
NET = {"layers": 2, "width": 32, "heads": 2, "context": CONTEXT, "ngram_rows": 0, "word_rows": 0}


def validation_loss(batch_tokens: int, steps: int, lr_scale: float, seed: int) -> float:
    lightning.seed_everything(seed, verbose=False)
    data = heldout.TextDataModule(
        {"name": "wikitext-2"},
        {"kind": "char"},
        batch_size=batch_tokens // CONTEXT,
        seed=seed,
        max_validation_tokens=VALIDATION_TOKENS,
    )
    network = heldout.Network(heldout.Transformer, data.tokenizer.size, {"pointer": False}, **NET)
    module = heldout.LanguageModule(
        network, data.tokenizer, seed=seed, stride=CONTEXT, lr_scale=lr_scale
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, limit_val_batches=0, barebones=True
    )
    trainer.fit(module, data)
    scorer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    return scorer.validate(module, data, verbose=False)[0]["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", metavar="BATCHxSTEPS")
    parser.add_argument("--scales", nargs="+", type=float, default=[0.5, 1, 2, 4])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(f"{'batch':>8}{'steps':>8}", *(f"{f'x{scale:g}':>7}" for scale in options.scales))
    for row in options.rows:
        batch_tokens, steps = map(int, row.split("x"))
        losses = (validation_loss(batch_tokens, steps, e, options.seed) for e in options.scales)
        print(f"{batch_tokens:8}{steps:8}", *(f"{loss:7.4f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
