"""The flags of the commands that do not train, which are also the keywords of the Python API.

A field is a flag, its type says which values it takes, and its docstring is its help. A field that
is True by default gives a flag that begins with `--no-`.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le

from heldout.support.errors import require

PositiveInt = Annotated[int, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]
Split = Literal["validation", "test"]


@dataclass(frozen=True)
class Options:
    """A group of options, each of which is checked against its type and its limit."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            # A text needs no check, and a file's name need not be the Unicode that pydantic wants.
            is_text = isinstance(value, str) and field.type in (str, str | None)
            if field.type == Sequence[str]:  # in Python, one string stands for a list of one
                is_one = isinstance(value, str) or not isinstance(value or (), Iterable)
                items = (value,) if is_one else tuple(value or ())
                require(all(isinstance(e, str) for e in items), f"{field.name} takes strings.")
                object.__setattr__(self, field.name, items)
            elif value is not field.default and not is_text:
                from heldout.support import schema  # pydantic would slow down --help

                schema.check(value, field.type, "--" + field.name.replace("_", "-"))


@dataclass(frozen=True)
class DeviceOptions(Options):
    """Where a model runs, and which code it may run."""

    device: str = "auto"
    """A torch device, such as cpu or cuda. `auto` takes a CUDA GPU if there is one."""
    trust_code: bool = False
    """Allow running Python code that comes with the model."""


@dataclass(frozen=True)
class ModelOptions(DeviceOptions):
    """How to load a model."""

    start_token: Literal["auto", "every", "first"] = "auto"
    """Put a pretrained model's start (BOS) token before every window, or only before the first.
    `auto` does as the model expects."""
    start_token_text: str | None = None
    """Put this token before each text, instead of a pretrained model's own start token."""
    special_tokens: bool = False
    """Read markers such as <|endoftext|> as a pretrained tokenizer's special tokens."""


@dataclass(frozen=True)
class ScoringOptions(Options):
    """What `eval` and `score` share."""

    window: PositiveInt | Literal["all"] | None = None
    """The sliding window's length in tokens, by default the model's own. `all` lets an LSTM carry
    its state through the whole text."""
    stride: PositiveInt | None = None
    """How many tokens the window moves each time. A smaller stride gives more context and takes
    longer. The default is the model's own, or half of a different --window."""
    batch_size: PositiveInt | None = None
    """How many windows to score at once. It affects speed and memory, but not the result."""
    separator: str | None = None
    """With --per document, what ends a document instead of blank lines: a marker such as [SEP], or
    a regular expression."""


@dataclass(frozen=True)
class EvalOptions(ScoringOptions):
    """Which text `eval` scores, and how."""

    split: Split | None = None
    """Which held-out split to score, by default validation."""
    data: str | None = None
    """Score a split of this corpus, such as wikitext-2, or of this other run."""
    text: str | None = None
    """Score this file, folder or glob, or - for standard input."""
    protocol: Literal["heldout", "hf"] = "heldout"
    """`heldout` scores every token once. `hf` follows Hugging Face's perplexity recipe, to
    reproduce published results."""
    per: Literal["line", "document"] | None = None
    """Score each line or document without the text before it, and add up the results."""
    end_token: bool = True
    """Do not score the end (EOS) token after each document, so that a fine-tuned run can be
    compared with other models."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data is None or self.text is None, "Give --data or --text, and not both.")
        require(self.per == "document" or not self.separator, "--separator needs --per document.")
        require(self.protocol != "hf" or not self.per, "Give --protocol hf or --per, and not both.")

    @property
    def split_name(self) -> str:
        return self.split or ("text" if self.text else "validation")


@dataclass(frozen=True)
class RowOptions(ScoringOptions):
    """What decides the rows of `score`."""

    per: Literal["line", "document", "word", "token"] = "line"
    """What to give one result for."""
    newline: bool = True
    """Do not score the newline that ends each text."""
    trailing_space: bool = False
    """With --per word, count the probability of each space with the word before it (Oh and
    Schuler, 2024)."""
    prefix: str = ""
    """Put this context before each text, without scoring it."""
    prefix_column: str | None = None
    """The column of a table that holds each text's prefix."""
    keep: Sequence[str] = ()
    """Copy these comma-separated columns of a table into the output. `all` copies every one."""
    group: Sequence[str] = ()
    """Read the rows of a table that agree in these comma-separated columns as one running text, and
    give each row its part of the result. For corpora with a word in each row."""
    shard: str | None = None
    """I/N splits the work among N jobs, and does the part of job I (from 1 to N)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.per == "word" or not self.trailing_space, "--trailing-space needs --per word.")
        require(not (self.prefix and self.prefix_column), "Give --prefix or --prefix-column.")
        require(self.per == "document" or not self.separator, "--separator needs --per document.")
        is_cut = self.separator or self.prefix_column
        require(not (self.group and is_cut), "--group takes no --separator or --prefix-column.")
        for name in ("keep", "group"):
            columns = map(str.strip, ",".join(getattr(self, name)).split(","))
            object.__setattr__(self, name, tuple(filter(None, columns)))
        index, total = self.shard_numbers
        require(1 <= index <= total, f"--shard is I/N with I from 1 to N, not {self.shard}.")

    @property
    def shard_numbers(self) -> tuple[int, int]:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (self.shard or "1/1").strip())
        return (int(match[1]), int(match[2])) if match else (0, 0)

    @property
    def keeps_all(self) -> bool:
        return self.keep == ("all",)

    @property
    def columns(self) -> list[str]:
        """The columns that these options name."""
        kept = () if self.keeps_all else self.keep
        return [*filter(None, [self.prefix_column]), *self.group, *kept]


@dataclass(frozen=True)
class NextOptions(Options):
    """What `next` shows."""

    top: PositiveInt = 10
    """How many tokens or words to show."""
    token_healing: bool | None = None
    """Show the tokens that could replace and complete the prompt's last token. By default that is
    done if the model would replace it, as in `generate`. --no-token-healing never does it."""
    words: bool = False
    """Show the likeliest completions to the end of a word, in place of single tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.words or self.top <= 1000, "With --words, --top can be at most 1000.")


@dataclass(frozen=True)
class SamplingSettings(Options):
    """How to generate text."""

    tokens: NonNegativeInt = 200
    """Generate at most this many tokens."""
    temperature: Annotated[float, Ge(0)] = 1.0
    """Lower values favour the likelier tokens, and 0 always takes the likeliest."""
    top_k: PositiveInt | None = None
    """Sample from only this many of the likeliest tokens."""
    top_p: Annotated[float, Gt(0), Le(1)] = 1.0
    """Sample from the likeliest tokens whose probabilities add up to this (nucleus sampling)."""
    seed: NonNegativeInt | None = None
    """The random seed, to repeat a sample."""
    stop: Sequence[str] = ()
    """End the sample just before this text. Repeatable."""
    token_healing: bool = True
    """Keep the prompt's last token as it is. By default the model may choose it again, in case the
    prompt ends inside a word."""
    ignore_eos: bool = False
    """Go on past a pretrained model's end (EOS) token."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(all(self.stop), "An empty --stop would end every sample at once. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class VerdictOptions(Options):
    """What `compare`, `report` and `study` share."""

    min_effect: Annotated[float, Gt(0)] | None = None
    """Give the verdict `equivalent` if a loss difference's interval is within this much of 0."""


@dataclass(frozen=True)
class CompareOptions(VerdictOptions):
    """Which runs `compare` and `report` compare with which."""

    baseline: str | None = None
    """The run to compare the others with, named by its folder or by a setting, as KEY=VALUE.
    KEY=null names the run that lacks KEY. The default is the run with the lowest loss."""
    by: Sequence[str] = ()
    """Make a separate comparison for each value of this setting. Repeatable."""
    best_of: Sequence[str] = ()
    """Treat this setting, such as lr_scale, as tuned, and compare each variant at its best value.
    Repeatable."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("by", "best_of"):
            keys = dict.fromkeys(key.lstrip("+") for key in getattr(self, name))
            object.__setattr__(self, name, tuple(keys))
        require("seed" not in self.best_of, "The best seed is only luck. Leave out --best-of seed.")
        for key in self.by:
            require(key not in self.best_of, f"Give {key} to --by or to --best-of, not to both.")
        require(self.baseline != "", "--baseline needs a run's folder, or KEY=VALUE.")

    def with_defaults(self, defaults: "CompareOptions") -> "CompareOptions":
        """Fill in what was not given from a study's own options."""
        return dataclasses.replace(
            self,
            baseline=self.baseline or defaults.baseline,
            by=self.by or [key for key in defaults.by if key not in self.best_of],
            min_effect=self.min_effect or defaults.min_effect,
        )

    def arguments(self) -> list[str]:
        """Return the command-line flags that give these options."""
        flags = [
            ("--baseline", self.baseline),
            *(("--by", key) for key in self.by),
            *(("--best-of", key) for key in self.best_of),
            ("--min-effect", self.min_effect),
        ]
        return [word for flag, value in flags if value is not None for word in (flag, str(value))]


@dataclass(frozen=True)
class StudyOptions(VerdictOptions):
    """The flags of `study`. One that is left out keeps its default, or a study file's value."""

    change: Sequence[str] = ()
    """The overrides to test against the baseline, in quotes, after an optional label, as in
    "Deeper: model.layers=4". Repeat it to test several changes. With none, the study only tunes."""
    across: Sequence[str] = ()
    """Repeat the study at each of a setting's values, as in model.width=48,96."""
    ladder: Sequence[str] = ()
    """Repeat the study at growing sizes, as in model.width=32,48,64, with training tokens growing
    too, and fit loss against compute. Repeat it to grow several settings together."""
    seeds: int | None = None
    """How many seeds to train for the baseline and each change after tuning, by default 3."""
    tune: Sequence[str] = ()
    """The setting to tune separately for the baseline and each change, or `none`. Repeat it to tune
    several in turn. The default is lr_scale, a factor on all learning rates."""
    test: bool | None = None
    """Take the final results from the test split. Tuning still uses validation."""
    config_dir: str | None = None
    """A folder with your own YAML files."""
