"""`init_from`: a trained model as a source of defaults and of weights.

The parent's settings go between heldout's defaults and the user's own. Those that stay `auto`,
such as the learning rate, are left to plan.py, which is told of the parent.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.config import AUTO, DROPOUTS, Values, defaults_in, model_kind
from heldout.data import hf_models
from heldout.data.corpus import Corpus
from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX, HfModel
from heldout.data.settings import DataSettings
from heldout.plan import Parent
from heldout.runs import moved
from heldout.runs.folder import Run
from heldout.support import array_files, schema
from heldout.support.errors import log, require
from heldout.support.files import sha256
from heldout.support.schema import flatten, updated

# The recipe for fine-tuning. Its learning rates and its length are in plan.py.
_FINE_TUNING = {"optimizer.kind": "adamw", "trainer.gradient_clip_val": 1.0}
_FINE_TUNING_CONTEXT = 256
# The key that tells which option of a config group was taken.
_KEY_OF_GROUP = {
    "model": "model._target_",
    "tokenizer": "tokenizer.kind",
    "optimizer": "optimizer.kind",
}
_SPLIT_KEYS = ("split", "split_by", "split_version", "separator", "shuffle")


@dataclass(frozen=True)
class ParentNet:
    """A trained net that a job starts from."""

    description: Mapping[str, Any]  # as in model.json
    weights: bytes
    run: Run | None  # the run that trained it, which a mixture may have outlived

    @property
    def section(self) -> dict[str, Any]:
        """The `model` section that builds this net."""
        head = dict(self.description["head"])
        return {
            "_target_": self.description["class"],
            **self.description["arguments"],
            "head": head,
        }

    def for_plan(self, corpus: Corpus) -> Parent:
        values = flatten(self.section, "model.")
        if self.run is None or not (rows := self.run.metrics()):
            return Parent(values)
        record, values = self.run.record, flatten(self.run.config()) | values
        best, before = min(rows, key=lambda row: row["val_loss"]), record.continuation
        sequences = values["batch_size"] * (values["trainer.accumulate_grad_batches"] or 1)
        tokens = best["step"] * sequences * values.get("model.context", self.description["window"])
        tokens += before.earlier_tokens if before else 0
        epochs = best["epoch"] + (before.earlier_epochs if before else 0)
        has_other_text = not has_same_text(self.run, corpus, "train")
        return Parent(values, record.auto, tokens, 0 if has_other_text else epochs, has_other_text)


def parent_run(init_from: str | None) -> Run | None:
    """Return the run that `init_from` names, or None for a pretrained model or a missing run."""
    run = Run(init_from) if init_from else None
    return run if run and run.exists else None


def hf_model_of(init_from: object) -> HfModel | None:
    """Return the pretrained model that `init_from` names, or None if it names a run or nothing."""
    is_named = isinstance(init_from, str) and init_from.startswith(PRETRAINED_PREFIX)
    return HfModel(str(init_from).removeprefix(PRETRAINED_PREFIX)) if is_named else None


def is_fine_tuning(config: Mapping[str, Any]) -> bool:
    return bool(config["model"].get("_target_") == PRETRAINED_NET)


def has_same_text(run: Run, corpus: Corpus, split: str) -> bool:
    return run.record.splits.get(split) == corpus.splits[split].sha256


def absolute(init_from: Any, saved: str | None = None) -> Any:
    """Make the folder in `init_from` absolute. It may have gone since a run `saved` its name."""
    if not isinstance(init_from, str) or init_from == saved:
        return init_from
    prefix = PRETRAINED_PREFIX if hf_model_of(init_from) else ""
    name = init_from.removeprefix(prefix)
    path = Path(name).expanduser().absolute()
    is_folder = not prefix or path.exists() or name.startswith(("~", "."))
    return f"{prefix}{path}" if is_folder or saved == f"{prefix}{path}" else init_from


def nets_of(run: Run) -> list[ParentNet]:
    """Return a run's net, or each net of a mixture."""

    def load(description: Mapping[str, Any], content: bytes) -> list[ParentNet]:
        if description["kind"] != "mixture":
            return [ParentNet(description, content, run)]
        arrays, nets = array_files.views_of(content), []
        for index, member in enumerate(description["members"]):
            if member["model"]["kind"] == "neural":
                weights = arrays[f"member.{index}"].tobytes()
                runs = (Run(folder) for folder in _places_of(run, Path(member["name"])))
                same = (e for e in runs if e.finished and e.weights_sha256() == sha256(weights))
                nets.append(ParentNet(member["model"], weights, next(same, None)))
        return nets

    return run.model(load)


def _places_of(mixture: Run, name: Path) -> Iterator[Path]:
    """Yield the folders in which a mixture's member may have been trained."""
    yield mixture.members / name
    if directory := mixture.record.working_directory:  # `heldout mix` names them by path
        yield directory / name
        yield Run(directory / name.parent).members / name.name
    if parent := mixture.config().get("init_from"):  # it may have kept its parent's members
        yield Run(parent).members / name


def merged(config: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Return `config` with the parent's settings, except for the `keys` that the user wrote."""
    config = config | {"init_from": absolute(config["init_from"])}
    values = flatten(config)
    below = tuple(f"{key}." for key in keys if "." in key)  # as in model.head={tied:true}
    named = {*keys, *(_KEY_OF_GROUP.get(key) for key in keys)}
    written = {
        key: value
        for key, value in values.items()
        # For the text, `auto` is a way of splitting. Anywhere else it leaves the choice open.
        if (key in named or key.startswith(below)) and (value != AUTO or key.startswith("data."))
    }

    defaults: Values
    if hf_model := hf_model_of(config["init_from"]):
        config, defaults = _with_pretrained_net(config, hf_model, written), {"data.end_token": True}
    else:
        run = Run.open(config["init_from"])
        require(
            run.model_description()["kind"] != "ngram",
            f"init_from needs a net or a mixture, and {run.folder} is an n-gram model. Count a new "
            "one on all of the text, with model=ngram.",
        )
        nets = nets_of(run)
        config = _with_net_of(run, nets, config, written)
        config["data"] = _data_after(run, config["data"], written, "data" in keys)
        defaults = _training_settings_of(nets[0], config) if nets else {}
    if is_fine_tuning(config):
        defaults = _FINE_TUNING | {k: v for k, v in defaults.items() if k.startswith("data.")}
    has_own_optimizer = "optimizer.kind" in written or "_target_" in config["optimizer"]
    if has_own_optimizer and defaults.get("optimizer.kind") != values.get("optimizer.kind"):
        defaults = {k: v for k, v in defaults.items() if not k.startswith("optimizer.")}
    if "batch_size" in written:
        defaults.pop("trainer.accumulate_grad_batches", None)
    defaults = {k: v for k, v in defaults.items() if k not in written and values.get(k) != AUTO}
    return updated(config, defaults)


def inherited_groups(config: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """Return the parent's option of each of Hydra's groups that a merged config has from it."""
    if not (run := parent_run(config["init_from"])):
        return {}
    theirs = run.record.choices
    groups = (each for each in (*_KEY_OF_GROUP, "data") if each in theirs and each not in typed)
    return {group: theirs[group] for group in groups if has_same_kind(run, group, config)}


def has_same_kind(run: Run, group: str, config: Mapping[str, Any]) -> bool:
    """Tell whether a section names the same class, algorithm or corpus as the run's."""
    saved = run.config()[group]
    return all(saved.get(key) == config[group].get(key) for key in ("_target_", "kind", "name"))


def _training_settings_of(net: ParentNet, config: Mapping[str, Any]) -> Values:
    """Return the settings with which a net was trained, as far as they suit the new run."""
    saved = flatten(net.run.config()) if net.run else {}
    keys = ["trainer.gradient_clip_val", "trainer.accumulate_grad_batches"]
    if "kind" in config["optimizer"] and "optimizer.kind" in saved:  # a class is named again
        keys += [f"optimizer.{key}" for key in config["optimizer"]]
    context = config["model"].get("net", config["model"]).get("context", saved.get("model.context"))
    has_own_window = config["validation"]["window"] or config["validation"]["stride"]
    if context == saved.get("model.context") and not has_own_window:
        keys += ["validation.window", "validation.stride"]
    return {key: saved[key] for key in keys if saved.get(key) is not None}


def continued_section(section: Mapping[str, Any], written: Values, prefix: str) -> dict[str, Any]:
    """Return a trained net's section with what the user wrote below `prefix`, if that may change.

    Even a setting that keeps the shapes, such as heads, can change what the weights mean.
    """
    saved = flatten(section)
    changed: Values = {key: AUTO for key in DROPOUTS if type(saved.get(key)) in (int, float)}
    for key, value in written.items():
        if (name := key.removeprefix(prefix)) != key:
            require(
                name.endswith(("dropout", "context")) or saved.get(name) == value,
                f"init_from keeps its parent's net and tokenizer, where {key} is "
                f"{saved.get(name, 'not set')}, not {value}. Only dropout and context can change, "
                "so leave that setting out of your command and your YAML files.",
            )
            changed[name] = value
    return updated(section, changed)


def _with_net_of(
    run: Run, nets: list[ParentNet], config: dict[str, Any], written: Values
) -> dict[str, Any]:
    tokenizer = continued_section(run.config()["tokenizer"], written, "tokenizer.")
    if run.model_description()["kind"] != "mixture":
        model = continued_section(nets[0].section, written, "model.")
    elif model_kind(model := config["model"]) != "mixture":  # its job reads the members itself
        model = defaults_in("model/mixture")
        own = {
            key.removeprefix("model."): v for key, v in written.items() if key.startswith("model.")
        }
        for key in own:
            require(
                key.partition(".")[0] in model.keys() - {"_target_"},
                f"{run.folder} is a mixture, so model.{key} does not apply. Change its nets' "
                "dropout with +model.net.dropout=P, or start from one net in its members/ folder.",
            )
        model = updated(model, own)
    return config | {"model": model, "tokenizer": tokenizer}


def _with_pretrained_net(config: dict[str, Any], model: HfModel, written: Values) -> dict[str, Any]:
    """Return `config` with a pretrained model's net and tokenizer. No weights are read yet."""
    if is_fine_tuning(config):  # this is the config.yaml of a fine-tuned run
        base = absolute(PRETRAINED_PREFIX + config["tokenizer"]["name"])
        require(
            config["init_from"] == base,
            f"This configuration is from fine-tuning {base}. To fine-tune {model.name}, start "
            "without that config.yaml.",
        )
        return config
    from heldout.nets.pretrained import portable_config

    hf_config, hf_tokenizer = model.config(), model.tokenizer()
    limit = hf_models.context_limit_of(hf_config) or _FINE_TUNING_CONTEXT
    net = {
        "_target_": PRETRAINED_NET,
        "context": min(_FINE_TUNING_CONTEXT, limit),
        "start_id": hf_models.start_id_of(hf_tokenizer),
        "start_every_window": hf_models.expects_start_token(hf_config, hf_tokenizer),
        "config": json.dumps(portable_config(hf_config.to_dict()), default=str),
    }
    tokenizer = {"kind": "pretrained", "name": model.name}
    return config | {
        "model": continued_section(net, written, "model."),
        "tokenizer": continued_section(tokenizer, written, "tokenizer."),
    }


def _data_after(run: Run, data: dict[str, Any], written: Values, is_named: bool) -> dict[str, Any]:
    """Return the parent's text unless another is named, and split a shared text as it did."""
    saved = run.config()["data"]
    own = {k.removeprefix("data."): v for k, v in written.items() if k.startswith("data.")}
    # job.py keeps the default corpus beside sources only if they add nothing but training text.
    only_adds = data.get("sources") and data["name"] != "custom" and "name" not in own
    has_place = any(key.endswith(("name", "path", "dataset")) for key in own)
    if not is_named and (only_adds or not has_place):
        run.require_whole("Name the text to train on, as in data=custom data.path=FILE.")
        log.info("No data is named, so training goes on with the text of %s.", run.folder)
        return updated(moved.data_of(run), {"score_repeats": False} | own)
    if data.get("sources") and (
        dropped := saved.get("sources", {}).keys() - data["sources"].keys()
    ):
        log.warning(
            "This run trains only on the sources that you name: %s. They are not added to those "
            "of %s, so name its %s again if you want to keep them.",
            *(", ".join(data["sources"]), run.folder, ", ".join(sorted(dropped))),
        )
    # The text is tokenized as the parent's was, so that the two can be compared.
    data = data | {k: True for k in ("special_tokens", "end_token") if saved[k] and k not in own}
    if run.is_export:  # it does not say how its text was split
        return data
    return _with_split_of(schema.build(DataSettings, saved, "data."), data, own)


def _with_split_of(earlier: DataSettings, data: dict[str, Any], written: Values) -> dict[str, Any]:
    """Split each text that the parent had as it did, or its training text would be validated on."""
    settings = schema.build(DataSettings, data, "data.")
    candidates = [e for e in (earlier, *earlier.named_sources().values()) if not e.only_trains]

    def inherited(text: DataSettings, stated: Collection[str]) -> dict[str, Any]:
        same = next((each for each in candidates if _is_same_text(each, text)), text)
        keys = {
            key: getattr(same, key)
            for key in _SPLIT_KEYS
            if getattr(text, key) == DataSettings.model_fields[key].default != getattr(same, key)
            if key not in stated
        }
        if keys.get("split_by", text.split_by) != "document":
            keys.pop("separator", None)
        return keys

    sources = settings.named_sources()
    if settings.has_one_text or (not settings.sources and _is_same_text(earlier, settings)):
        return data | inherited(settings.replace(sources={}), written)
    stated = settings.sources or {name: {"path": each.path} for name, each in sources.items()}
    added = {name: inherited(each, {*written, *stated[name]}) for name, each in sources.items()}
    if not any(added.values()):
        return data
    # The paths of a list have no settings of their own, so they become named sources.
    return data | {"path": None, "sources": {name: stated[name] | added[name] for name in stated}}


def _is_same_text(earlier: DataSettings, now: DataSettings) -> bool:
    """Tell whether both name the same places. A place that is gone may have been moved."""
    if earlier.sources or not earlier.locations or len(earlier.locations) != len(now.locations):
        return False
    return earlier.configuration == now.configuration and all(
        old.resolve() == new.expanduser().resolve() or (old.name == new.name and not old.exists())
        for old, new in zip(map(Path, earlier.locations), map(Path, now.locations), strict=True)
    )
