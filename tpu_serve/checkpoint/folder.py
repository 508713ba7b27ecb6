"""Finds a checkpoint's files, in a folder or on the hub. Weights are downloaded last, so that a refusal is quick."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

from tpu_serve.errors import CheckpointError, ConfigError

INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


@dataclass(frozen=True)
class Folder:
    path: Path
    repository: str | None = None

    @classmethod
    def find(cls, model: str, revision: str | None) -> "Folder":
        path = Path(model).expanduser()
        if model and path.is_dir():
            if revision:
                raise ConfigError(f"revision applies to models on the hub, but {model!r} is a folder")
            return cls(path)
        if path.is_file():
            raise CheckpointError(f"{model!r} is a file; give the folder that holds config.json")
        return cls(_download(model, revision, SMALL_FILES), model)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.path / name
        if not required and not path.exists():
            return {}
        try:
            content = json.loads(path.read_bytes())  # from bytes, it sees through a byte order mark
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        names = ["model.safetensors"]
        if index := self.read_json(INDEX, required=False):
            files = index.get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
                raise CheckpointError(f"{INDEX} has no weight_map from tensors to files of the same folder")
            names = sorted(set(files.values()))
        if self.repository:
            _download(self.repository, self.path.name, names)  # a snapshot's folder is named after its commit
        if index or (self.path / names[0]).exists():
            return [self.path / name for name in names]
        if unindexed := sorted(self.path.glob("[!.]*.safetensors")):
            return unindexed
        raise CheckpointError(
            f"{self.repository or self.path} has no safetensors weights. Pickled ones (.bin, .pt) are never opened"
        )


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except HFValidationError:
        raise CheckpointError(f"there is no folder {repository!r}, nor is that the name of a hub model") from None
    except LocalEntryNotFoundError:
        raise CheckpointError(f"there is no folder {repository!r}, and the hub cannot be reached") from None
    except OSError as error:
        reason = " ".join(str(error).split("\n")[:3]).strip()
        raise CheckpointError(f"there is no folder {repository!r}, and the hub did not provide it: {reason}") from None
