"""Upgrades a run's meta.json, and the fingerprint in its checkpoint, to format version 3."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.runs.migrations.config import plan_outputs, upgrade_settings
from heldout.runs.record import hash_of_code
from heldout.support.errors import HeldoutError
from heldout.support.files import sha256

if TYPE_CHECKING:
    from heldout.runs.folder import Run

# Before version 3, a run recorded a hash of each of heldout's modules that training imported. These
# are the hashes in the release 2e8557a, which learns just what training version 1 does.
_TRAINING_VERSION_1 = """
    02c67bc1 033853a2 07cf58f9 0ae86450 0d100d74 0fbe38bc 0fddc6b3 12917e5b 13abb76e 18d106d2
    1a1283f3 1a46c87c 1ffdb611 209f1aba 2134a470 24400f6e 24c039fe 2da18cb1 2f1c35ab 300ef8d2
    3550c9f7 37292b6f 38f494a4 39847260 39d7985c 3a4e4e58 3aa90c81 3eea369f 432a10bc 43f64dc1
    456adb43 4678bb26 46de181b 48ded670 4acca043 4adcc295 4ae359e8 4e1baf10 4ee267b7 500c5575
    531f1b75 5a0cc747 5a365ae0 5a595f30 5bebe426 5dd1a225 5dd612f0 61b9519c 61f4d428 6e1115d1
    70f202fe 7e6c8a88 7e827dd2 806ab49e 838c8ea4 85f6dffe 879ccb7c 8c30c2d2 8e023ca9 8e3bd267
    9434eec3 96a007e8 9c96a1a1 9d2651b7 9fa646bc a79c98af a914b219 a9230030 aab45742 ab0f228c
    b0a52e61 b1babfc2 b53564ea b5a0cf5d b61d375c bce3561a bfed7e0c c4a7eb90 c5e47107 c8cbdc45
    ceb246d3 cef93d6e cefd9708 cfd946e3 d097c8e5 d452c9b1 d66ada56 d741c710 da96694d ddd109ec
    de6c0361 e16002ff e3b0c442 e604a24a e77d9c04 eb9ed131 ee5d50e6 f4e3ec24 f85754e6 fa8b9e91
    fbac79fe fcef7a37 fe295ca7
"""


def upgrade_record(meta: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a `RunRecord`, from a run's meta.json and config.yaml as stored."""
    training = dict(meta.get("training", {}))
    if training.get("precision") == "32":
        training["precision"] = "32-true"
    if "members" in training:  # they were listed in the order in which they were named
        training["members"] = "+".join(sorted(training["members"].split("+")))
    if code_files := _with_training_version(training.get("code_files", {})):
        training |= {"code": hash_of_code(code_files), "code_files": code_files}
    return {
        **meta,
        "format_version": 3,
        "training": training,
        "chosen": meta.get("chosen", training.get("chosen", {})),
        **plan_outputs(config, meta),
    }


def upgrade_fingerprint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the training fingerprint of a checkpoint that is known to be of version 1 or 2."""
    hashes = {key[5:]: each for key, each in saved.items() if key.startswith("code.")}
    fingerprint = upgrade_settings(saved)
    if code_files := _with_training_version(hashes):
        fingerprint = {k: v for k, v in fingerprint.items() if not k.startswith("code.")}
        fingerprint |= {f"code.{name}": each for name, each in code_files.items()}
        fingerprint["code"] = hash_of_code(code_files)
    return fingerprint


def _with_training_version(code_files: Mapping[str, str]) -> dict[str, str] | None:
    """Put the training version in place of the hashes of heldout's modules, if they show one.

    Runs of any other release, or of an edited checkout, keep their hashes, and pool as they did.
    """
    ours = {name: each for name, each in code_files.items() if name.startswith("heldout.")}
    if not ours or not set(ours.values()) <= set(_TRAINING_VERSION_1.split()):
        return None
    return {"heldout": "1"} | {name: each for name, each in code_files.items() if name not in ours}


def recover_net_weights(mixture: "Run") -> list[str]:
    """Return `training.net_weights` for a mixture, or its evaluation, that did not record them."""
    import safetensors.numpy

    def hash_members(description: Mapping[str, Any], weights: bytes) -> list[str]:
        arrays = safetensors.numpy.load(weights)
        return [
            sha256(arrays[f"member.{index}"].tobytes())[:12]
            for index, member in enumerate(description["members"])
            if member["model"]["kind"] == "neural"
        ]

    if not mixture.is_evaluation:
        return mixture.model(hash_members)
    record = mixture.record
    with suppress(HeldoutError, OSError):
        scored = mixture.open(Path(record.working_directory or ".", record.model or ""))
        if scored.record.training == record.training:
            return scored.model(hash_members)
    return ["unknown nets"]
