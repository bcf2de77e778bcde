"""The automatic choices for a net that starts from a trained one. They replace only defaults."""

from typing import Any

from heldout.data.corpus import Corpus
from heldout.nets.base import Net
from heldout.runs.folder import Run
from heldout.runs.record import flatten, upgraded
from heldout.training.budget import automatic
from heldout.training.config.defaults import optimizer_defaults
from heldout.training.config.origins import Origin, left_at_default, origin_of
from heldout.training.config.settings import Overrides, Settings
from heldout.training.parent import ParentNet, has_same_text

# (least ratio of new to earlier training tokens, lr_scale) pairs. Returning to the full learning
# rate undoes the parent's decay, and a short run has no time to win that back. The levels are few,
# so that timed seeds get the same one.
_LR_SCALES = ((0, 0.1), (0.1, 0.2), (0.4, 0.4), (2.5, 0.5))
_LR_SCALE_FOR_NEW_TEXT = 0.6  # there is more to learn, and less to lose
_LEARNING_RATES = ("optimizer.lr", "optimizer.embedding_lr", "optimizer.other_lr")
_WEIGHT_DECAYS = ("optimizer.weight_decay", "optimizer.embedding_weight_decay")


def inherited(
    settings: Settings, net_class: type[Net], corpus: Corpus, parent: ParentNet
) -> Overrides:
    """Return the parent's optimizer, batch size and validation window."""
    if net_class.gives_logits or not settings.continuing:  # fine-tuning has defaults of its own
        return {}
    if parent.run is None:
        return automatic.regularisation(_as_new(settings, net_class), net_class, corpus, 0, 1)
    config = upgraded(parent.run.config())
    saved = flatten(config)
    values = {"trainer.gradient_clip_val": saved.get("trainer.gradient_clip_val")}
    if _keeps_optimizer(settings, config):
        values |= {f"optimizer.{key}": saved.get(f"optimizer.{key}") for key in settings.optimizer}
        del values["optimizer.decay_share"]
        if "lr_scale" not in parent.run.meta().get("chosen", {}):  # the user has tuned it
            values |= {key: _rounded(saved[key] * config["lr_scale"]) for key in _LEARNING_RATES}
    context = parent.description["arguments"].get("context")
    if settings.model.get("context") == context and not any(
        (settings.validation.window, settings.validation.stride)
    ):
        values |= {key: saved.get(key) for key in ("validation.window", "validation.stride")}
    if origin_of(settings, "batch_size") is Origin.DEFAULT:
        values["batch_size"] = config["batch_size"]
        if has_same_text(parent.run, corpus, "train"):
            key = "trainer.accumulate_grad_batches"
            values[key] = saved.get(key)
        elif context := settings.model.get("context"):
            largest = automatic.largest_batch(corpus, context)
            values["batch_size"] = min(config["batch_size"], largest)
    current = flatten(settings.to_config())
    return left_at_default(
        settings, {k: v for k, v in values.items() if v not in (None, current[k])}
    )


def for_length(
    settings: Settings, net_class: type[Net], corpus: Corpus, parent: ParentNet
) -> Overrides:
    """Choose the learning rate, its schedule and the regularisation, once the length is known."""
    if net_class.gives_logits or settings.origins.is_inherited or not settings.continuing:
        return {}
    length, earlier = settings.length, parent.training_so_far(corpus)
    context = settings.model.get("context", parent.description["window"])
    tokens_per_step = (
        settings.sequences_per_batch * settings.trainer.accumulate_grad_batches * context
    )
    steps_per_epoch = max(1, len(corpus.train) // tokens_per_step)
    steps = (
        length.planned_ends[-1][1] if length.planned_ends else length.step_limit(steps_per_epoch)
    )

    ratio = 1.0  # where either length is unknown
    if steps and earlier["earlier_tokens"]:
        ratio = steps * tokens_per_step / earlier["earlier_tokens"]
    scale = max(level for least, level in _LR_SCALES if ratio >= least)
    if parent.run and not has_same_text(parent.run, corpus, "train"):
        scale = _LR_SCALE_FOR_NEW_TEXT
    choices = _scaled_learning_rates(settings, scale)
    if settings.scheduler.get("kind") == "linear":
        choices |= left_at_default(settings, {"optimizer.decay_share": 1.0})
    if length.minutes and steps:  # only a time budget chooses the regularisation
        epochs = earlier["earlier_epochs"] + steps / steps_per_epoch
        choices |= _regularisation(settings, net_class, corpus, parent, epochs, steps_per_epoch)
    return choices


def _keeps_optimizer(settings: Settings, config: dict[str, Any]) -> bool:
    """Tell whether the parent's `optimizer` section applies. One that names a class never does."""
    own, saved = settings.optimizer, config.get("optimizer", {})
    if "_target_" in own or "_target_" in saved or "kind" not in saved:
        return False
    is_open = "optimizer" not in settings.origins.typed and (
        origin_of(settings, "optimizer.kind") is Origin.DEFAULT
    )
    return is_open or own["kind"] == saved["kind"]


def _scaled_learning_rates(settings: Settings, scale: float) -> Overrides:
    """Scale the learning rates, except those that the user set, which hold as they are."""
    if origin_of(settings, "lr_scale") is not Origin.DEFAULT:
        return {}
    values = flatten(settings.to_config())
    present = [key for key in _LEARNING_RATES if values.get(key) is not None]
    free = [key for key in present if origin_of(settings, key) in (Origin.DEFAULT, Origin.CHOSEN)]
    if "_target_" in settings.optimizer:  # its file's values stand in for the defaults
        free = [key for key in present if origin_of(settings, key) is not Origin.TYPED]
    if free == present:
        return {"lr_scale": scale}
    return {key: _rounded(scale * values[key]) for key in free}


def _regularisation(
    settings: Settings,
    net_class: type[Net],
    corpus: Corpus,
    parent: ParentNet,
    epochs: float,
    steps_per_epoch: int,
) -> Overrides:
    """Raise dropout and weight decay to those of one run of all these epochs."""
    new = _as_new(settings, net_class)
    suited = automatic.regularisation(new, net_class, corpus, epochs, steps_per_epoch)
    values, choices = flatten(settings.to_config()), Overrides()
    for key in suited:
        if key in _WEIGHT_DECAYS:
            is_open = origin_of(settings, key) in (Origin.DEFAULT, Origin.CHOSEN)
        else:
            is_open = key.endswith("dropout")
        if is_open and not (parent.run and _was_set_by_user(parent.run, key)):
            choices[key] = max(suited[key], values.get(key, 0))
    return choices


def _as_new(settings: Settings, net_class: type[Net]) -> Settings:
    """Return the settings with the default regularisation and optimizer of an untrained net."""
    values = flatten(settings.to_config())
    dropouts = net_class.presets.dropout_keys if net_class.presets else ()
    defaults = {key: 0.0 for key in dropouts if key in values}
    defaults |= {
        k: v for k, v in flatten(optimizer_defaults(), "optimizer.").items() if k in _WEIGHT_DECAYS
    }
    chosen = {k: v for k, v in settings.origins.chosen.items() if k not in defaults}
    return settings.with_values(defaults | {"init_from": None, "origins.chosen": chosen})


def _was_set_by_user(run: Run, key: str) -> bool:
    meta = run.meta()
    default = flatten(optimizer_defaults(), "optimizer.").get(key, 0)
    differs = flatten(run.config()).get(key, default) != default
    return key in meta.get("kept", ()) or (differs and key not in meta.get("chosen", {}))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
