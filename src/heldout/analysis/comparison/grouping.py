"""Decides which runs share a comparison, which share a row as seeds, and how the rows differ."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from heldout.analysis.comparison.scored_runs import PROTOCOL_SETTINGS, Job, ScoredRun
from heldout.runs.identity import source_weights

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
SeedGroup = list[ScoredRun]

# These say where a text was and how it was cut. The hashes of the splits say what it was.
_LOCATIONS = (
    *("data.path", "data.validation", "data.test", "data.dataset"),
    *("data.split", "data.split_by", "data.split_version"),
)
# With the text, its weights, the tokenizer and the seed, these decide each step's tokens.
_BATCH_KEYS = ("batch_size", "model.context", "trainer.accumulate_grad_batches")
_HASHES = ("code.", "start.", "text.", "model.config.")


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for each in items:
        groups[key(each)].append(each)
    return dict(groups)


def clustered(items: Iterable[T], fits: Callable[[T, list[T]], bool]) -> list[list[T]]:
    """Put each item into the first group that it fits, or else into a new one."""
    groups: list[list[T]] = []
    for each in items:
        if group := next((group for group in groups if fits(each, group)), None):
            group.append(each)
        else:
            groups.append([each])
    return groups


class Part(NamedTuple):
    """The runs of one comparison."""

    by: dict[str, Any]  # the values that set them apart from the runs of other comparisons
    runs: list[ScoredRun]


def partition(runs: Sequence[ScoredRun], keys: Sequence[str]) -> list[Part]:
    """Divide the runs by their values of `keys`, and by the text that they scored."""
    parts = []
    by_values = grouped(runs, lambda each: tuple(comparable(each.setting(key)) for key in keys))
    for same in by_values.values():
        by, texts = {key: same[0].setting(key) for key in keys}, _by_text(same)
        # A run that was named, and is alone with its text, was meant to be compared with others.
        alone = [text.runs[0] for text in texts if len(text.runs) == 1]
        if len(alone) < len(texts) > 1 and not any(each.was_named for each in alone):
            parts += [Part(by | text.by, text.runs) for text in texts]
        else:
            parts.append(Part(by, same))
    return [each for part in parts for each in _by_vocabulary(part)]


def _by_vocabulary(part: Part) -> list[Part]:
    """Set apart a folder's word models, which can be compared only within their vocabulary."""
    groups = grouped(
        part.runs,
        lambda e: "lossless" if e.scores.lossless else e.protocol.tokenizer_sha256[:8],
    )
    can_compare = len(groups) > 1 and any(group_by_seed(each)[1:] for each in groups.values())
    if not can_compare or any(each.was_named for each in part.runs):
        return [part]
    return [Part(part.by | {"vocabulary": name}, same) for name, same in groups.items()]


def _by_text(runs: Sequence[ScoredRun]) -> list[Part]:
    """Divide the runs by their text. Name each by a setting that tells them apart, or by a hash."""
    texts = grouped(runs, lambda each: each.protocol.text_sha256)
    # The data settings of an `eval --out` folder are those of its model's training text.
    if not any(each.run.is_evaluation for each in runs):
        keys = [key for key in runs[0].settings if key.startswith("data.")]
        for key in ("data.name", "data.path", *keys):
            values = [{comparable(each.setting(key)) for each in same} for same in texts.values()]
            if all(len(each) == 1 for each in values) and len(set.union(*values)) == len(texts):
                return [Part({key: same[0].setting(key)}, same) for same in texts.values()]
    return [Part({"text": digest[:8]}, same) for digest, same in texts.items()]


def group_by_seed(runs: Sequence[ScoredRun]) -> list[SeedGroup]:
    """Group the independent seeds of each experiment. A run that repeats one begins a new group."""

    def is_new_seed(run: ScoredRun, group: SeedGroup) -> bool:
        return all(
            is_same_experiment(run, each) and run.randomness.isdisjoint(each.randomness)
            for each in group
        )

    return clustered(runs, is_new_seed)


def is_same_experiment(a: ScoredRun, b: ScoredRun) -> bool:
    """Tell whether two runs were trained and scored alike, whatever their seeds and names."""
    validation: list[Any] = [each.record.splits.get("validation") for each in (a, b)]
    if None in validation:  # an `eval --out` folder does not record that hash
        validation = [each.settings.get("data.validation") for each in (a, b)]
    return (
        _experiment(a) == _experiment(b) and validation[0] == validation[1] and a.has_same_tokens(b)
    )


def _experiment(run: ScoredRun) -> tuple[Any, ...]:
    settings = {key: value for key, value in run.settings.items() if key not in _LOCATIONS}
    if "start" in settings:  # a hash of the weights that init_from named
        settings.pop("init_from", None)
    used = run.protocol
    scoring = used.window, used.stride, used.precision, used.mixing, used.variant
    return settings, scoring, run.training_text, run.arm, run.progress


def shares_seeds(a: SeedGroup, b: SeedGroup) -> bool:
    """Tell whether two rows can be paired: they have the same seeds, and so the same batches."""
    if len(a) < 2 or {each.seed for each in a} != {each.seed for each in b}:
        return False
    ours, theirs = a[0], b[0]
    return (
        ours.family == theirs.family == "net"
        and ours.has_same_tokenizer(theirs)
        and ours.training_text == theirs.training_text
        and all(ours.settings.get(key) == theirs.settings.get(key) for key in _BATCH_KEYS)
        and source_weights(ours.settings) == source_weights(theirs.settings)
    )


def comparable(value: Any) -> str:
    """Return a text that equal values of a setting share, such as 1 and 1.0."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def differing_keys(a: Job, b: Job) -> set[str]:
    ours, theirs = a.settings, b.settings
    keys = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    are_scored = isinstance(a, ScoredRun) and isinstance(b, ScoredRun)
    return keys if are_scored else keys.difference(PROTOCOL_SETTINGS)


def unexplained_keys(a: Job, b: Job, named: Sequence[str]) -> set[str]:
    """Return the keys in which two runs differ, except those that follow from the `named` ones."""
    sections = tuple(f"{name.removesuffix('._target_')}." for name in named)
    differing = differing_keys(a, b)
    explained = {key for key in differing if f"{key}.".startswith(sections)}
    if named:  # heldout's own choices follow the other settings
        explained |= a.auto & b.auto
    if any(key == "model" or key.endswith("_target_") for key in explained):
        explained |= {key for key in differing if _is_code_hash(key)}  # a class brings its code
    return differing - explained


def _is_code_hash(key: str) -> bool:
    return key.partition(".")[0] == "code"


def settings_to_show(runs: Sequence[Job], always: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Return each run's values of the keys in `always`, and of those in which two runs differ."""
    differing, shows_text = set(always), False
    for own, other in itertools.combinations(runs, 2):
        sides = itertools.permutations([own.settings, other.settings])
        keys = {key for a, b in sides for key in a if _is_worth_showing(key, a, b)}
        differing |= keys
        # A file that was edited between two runs differs in no setting.
        if not any(key.startswith("data.") for key in keys):
            shows_text |= len({own.training_text, other.training_text} - {None}) > 1
    return [
        {key: value for key, value in each.settings.items() if key in differing}
        | ({"text.train": each.training_text[:8]} if shows_text and each.training_text else {})
        for each in runs
    ]


def without_hashes(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if not (f"{key}.".startswith(_HASHES) or (key == "members" and "#" in value))
    }


def _is_worth_showing(key: str, own: dict[str, Any], other: dict[str, Any]) -> bool:
    """Another value is worth showing. That an LSTM lacks a transformer's heads is not."""
    if key in other:
        return comparable(own[key]) != comparable(other[key])
    if key in PROTOCOL_SETTINGS:
        return True
    if own[key] is None or _is_code_hash(key) or "batch_size" not in other:
        return False
    section = key.partition(".")[0]
    class_key = "model" if section == "model" else f"{section}._target_"
    return key == class_key or own.get(class_key) == other.get(class_key)
