"""Keeps the tokenizer and generation settings of a fine-tuned model's base model, for exports."""

import shutil
from pathlib import Path

from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX, HfModel
from heldout.runs.folder import Run
from heldout.support.errors import HeldoutError
from heldout.support.files import staged


def copy_base_model_files(source: str, target: Path) -> None:
    """Create the folder `target` from `hf:NAME` or a fine-tuned run, if the files can be found."""
    if target.exists():  # by now the name may stand for another model
        return
    if source.startswith(PRETRAINED_PREFIX):
        _save_from_pretrained(source.removeprefix(PRETRAINED_PREFIX), target)
        return
    run = Run(Path(source).expanduser())
    if run.base_model.is_dir():
        with staged(target) as folder:
            shutil.copytree(run.base_model, folder)
    elif run.has_config and (config := run.config())["model"]["_target_"] == PRETRAINED_NET:
        name = config["tokenizer"].get("name")
        if name:  # an export keeps only a name on the Hub
            _save_from_pretrained(name, target)


def _save_from_pretrained(name: str, target: Path) -> None:
    path = Path(name).expanduser()
    if path.is_absolute() and not path.exists():
        return
    try:
        model = HfModel(name)
        tokenizer, generation_config = model.tokenizer(), model.generation_config()
    except (HeldoutError, OSError, ValueError):
        return
    # These name code to import, or say how the files were found on this machine.
    for key in ("auto_map", "is_local", "local_files_only"):
        tokenizer.init_kwargs.pop(key, None)
    with staged(target) as folder:
        tokenizer.save_pretrained(folder)
        # Its save_pretrained refuses settings that published models have, such as a temperature
        # without do_sample.
        generation_config.to_json_file(folder / "generation_config.json")
