import dataclasses
import shutil
import zlib

import numpy as np
import pytest
import yaml
from support import TINY, prose

from heldout import LanguageModule
from heldout.cli import main
from heldout.runs.folder import Run
from heldout.runs.study_folder import FinalRun, StudyFolder
from heldout.scoring.scores import SourceRange
from heldout.support import schema
from heldout.support.files import sha256

TEXT_BYTES = 12_000  # enough for an interval on each of two sources


@pytest.fixture(scope="session")
def stages(tmp_path_factory, isolated_environment):
    """Holds a run, `done`, and its folder as it was after 2 and 7 steps, as `at2` and `at7`."""
    folder, original = tmp_path_factory.mktemp("stages"), LanguageModule.training_step
    (folder / "text.txt").write_text(prose(1500))

    def copying(self, *batch):
        if self.global_step in (2, 7):
            shutil.copytree(folder / "done", folder / f"at{self.global_step}")
        return original(self, *batch)

    data = ["data=custom", f"data.path={folder}/text.txt", "sample_tokens=0"]
    steps = ["trainer.max_steps=8", "trainer.val_check_interval=3"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LanguageModule, "training_step", copying)
        assert main.run(["train", *TINY["transformer"], *data, *steps, f"out={folder}/done"]) == 0
    return folder


@pytest.fixture
def make_run(stages):
    """Writes a run whose loss is exactly `loss`. A dict gives the loss on each of two sources."""
    template = Run(stages / "done")
    original, config = template.scores("validation"), template.config()
    unused = shutil.ignore_patterns("checkpoints", "scores", "summary.json", "model.safetensors")

    def make(folder, loss, settings=None, seed=0, noise=0.1, text="prose", cost=None, **fields):
        run = Run(shutil.copytree(template.folder, folder, ignore=unused))
        own = {"seed": seed, "data.path": f"/{text}.txt"} | (settings or {})
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        content = yaml.dump(schema.updated(config, own), Dumper=dumper, sort_keys=False)
        (run.folder / "config.yaml").write_text(content)
        fields = {"data": f"{text}.txt", "auto": [], "chosen": {}} | fields
        record = template.record.model_copy(update=fields)
        record.set_cost(record.cost.model_copy(update={"train_seconds": 60.0} | (cost or {})))
        run.write_record(record)

        content = (text.encode() * TEXT_BYTES)[:TEXT_BYTES]
        parts = loss if isinstance(loss, dict) else {None: loss}
        random = np.random.default_rng(zlib.crc32(folder.encode()))
        size = len(content) // len(parts)
        losses, sources = [], []
        for index, (name, mean) in enumerate(parts.items()):
            errors = random.normal(0, noise, size)
            losses.append(mean + errors - errors.mean())
            start, end = index * size, (index + 1) * size
            ranges = {"byte_start": start, "byte_end": end, "token_start": start, "token_end": end}
            if name:
                sources.append(SourceRange(name, **ranges))
        scores = dataclasses.replace(
            original,
            text=content,
            log_probs=-np.concatenate(losses).astype(np.float32),
            byte_lengths=np.ones(len(content), int),
            protocol=dataclasses.replace(original.protocol, text_sha256=sha256(content)),
            sources=sources,
            **{"unit_ends": (), "is_unknown": None, "repeats": None, "left_out": None},
        )
        run.write_scores("validation", scores)
        return run

    return make


@pytest.fixture
def make_seeds(make_run):
    """Writes a run for each loss, with the seeds 0, 1, ... unless `seeds` names others."""

    def make(prefix, losses, settings=None, seeds=None, **options):
        for seed, loss in zip(seeds or range(len(losses)), losses, strict=True):
            make_run(f"{prefix}{seed}", loss, settings, seed, **options)

    return make


@pytest.fixture
def make_study(make_run):
    """Writes the folder `study` from (arm, condition, loss, FLOPs). No loss means divergence."""

    def make(cells, seeds=2):
        folder, finals = StudyFolder("study"), []
        for index, (arm, condition, loss, flops) in enumerate(cells):
            for seed in range(seeds):
                options = {} if loss else {"status": "failed", "failure": "diverged"}
                options |= {"seed": seed, "noise": 0.01, "cost": {"train_flops": int(flops)}}
                run = make_run(f"study/{index}/{seed}", (loss or 0) + seed / 100, **options)
                finals.append(FinalRun(run, arm, condition))
        folder.write_final_runs(finals)
        folder.study_file.write_text("{}")
        return folder

    return make
