"""Notices each YAML file that Hydra reads from a run or a study, however it was led there.

Hydra acts on parts of a file while it composes, so those are checked as the file is read. The
classes that it names are checked when a job imports them.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.singleton import Singleton
from hydra.plugins.config_source import ConfigResult

from heldout.runs.folder import Run
from heldout.runs.study_folder import StudyFolder
from heldout.support import trust


class StoredConfigs(metaclass=Singleton):
    """What this command has read. Launchers take Hydra's singletons along to other processes."""

    trust_code = False
    folder: Path | None = None  # a run or a study from which a file was read
    repeated: Run | None = None  # the run whose config.yaml was read


def watch(trust_code: bool) -> None:
    stored = StoredConfigs()
    stored.trust_code, stored.folder, stored.repeated = trust_code, None, None
    SourcesRegistry.instance().types["file"] = FileConfigSource


class FileConfigSource(file_config_source.FileConfigSource):  # Hydra demands this name
    def load_config(self, config_path: str) -> ConfigResult:
        result, stored = super().load_config(config_path), StoredConfigs()
        file = Path(os.path.abspath(os.path.join(self.path, config_path)))
        target = Path(self.path, self._normalize_file_name(config_path)).resolve()
        if folder := next(filter(_is_stored, [*file.parents, *target.parents]), None):
            with trust.only((), str(folder), unless=stored.trust_code):
                trust.require_trusted(_more_than_settings(config_path, result))
            stored.folder = folder
            if target.name.startswith("config") and Run(target.parent).exists:
                stored.repeated = Run(target.parent)
        return result


def _is_stored(folder: Path) -> bool:
    return (Run(folder).exists and Run(folder).has_config) or StudyFolder(folder).exists


def _more_than_settings(config_path: str, result: ConfigResult) -> Iterator[str]:
    yield from (key for key in ("hydra", "defaults") if key in list(result.config))
    yield from trust.resolvers_in(repr(result.config))
    if config_path.startswith("hydra/") or "hydra" in (result.header.get("package") or ""):
        yield "hydra"
