"""Chooses the saved source files with which a job resumes, or starts from another run."""

from pathlib import Path

from heldout.runs.folder import Run
from heldout.runs.saved_code import codes_in, read_code
from heldout.support.errors import log, require
from heldout.support.user_code import Code, changed_files, has_originals
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Settings


def inherited_code(settings: Settings) -> Code:
    """Return the user's files as the earlier run had them. It is empty for a new run."""
    codes: list[Code] = []
    if run := resumed_run(settings.out, settings.resume):
        codes = [read_code(each.code) for each in Run.all_in(run.members) or [run]]
    elif settings.init_from and settings.trust_code:
        run = Run(Path(settings.init_from))
        codes = run.model(lambda description, _: codes_in(description)) if run.exists else []
    if not run:
        return {}
    code = {path: text for each in codes for path, text in each.items()}
    require(
        all(code[path] == text for each in codes for path, text in each.items()),
        f"The members of {run.folder} were trained with different versions of one file. Continue "
        "each of them by itself, and mix the results.",
    )
    if changed := changed_files(code):
        require(
            settings.trust_code or has_originals(code),
            f"{run.folder} was trained with {', '.join(changed)}, which cannot be found here. To "
            "run its own copy of that code, add trust_code=true.",
        )
        log.warning(
            "Using the copy of %s in %s, since the original %s.",
            ", ".join(changed),
            run.folder,
            "has changed" if has_originals(code) else "is not here",
        )
    return code
