"""Finds a checkpoint's files, in a folder or on the hub. Weights are downloaded only on request."""

import difflib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from tqdm.auto import tqdm

from tpu_serve.checkpoint.files.hub import call_hub
from tpu_serve.errors import CheckpointError, ConfigError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


@dataclass(frozen=True)
class Folder:
    """A checkpoint's folder: a local one, or the snapshot of a model on the hub."""

    path: Path
    repository: str | None = None  # the model's name on the hub; the folder is then named after the commit
    cache: Path | None = None

    @classmethod
    def find(cls, model: str, revision: str | None, download_dir: str | None) -> "Folder":
        """Opens a local folder, or else downloads the config and tokenizer files of that model on the hub."""
        path = Path(os.path.expanduser(model))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
        try:
            path.exists()
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot open the model's folder: {error}") from None
        if model and path.is_dir():
            if revision:
                raise ConfigError(f"revision applies to models on the hub, but {model!r} is a folder")
            return cls(path)
        if path.is_file():
            raise CheckpointError(f"{model!r} is a file; give the folder that holds config.json")
        cache = Path(download_dir).expanduser() if download_dir else None
        fetch = partial(
            snapshot_download,
            model,
            revision=revision,
            cache_dir=cache,
            allow_patterns=SMALL_FILES,
            tqdm_class=_NoProgressBar,
        )
        return cls(Path(str(call_hub(fetch, f"there is no folder {model!r}{_did_you_mean(path)}"))), model, cache)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.path / name
        if not required and not path.exists():
            return {}
        try:
            content = json.loads(path.read_bytes())  # given bytes, json accepts a byte order mark
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a JSON object")
        return content

    def weight_files(self) -> dict[str, set[str]]:
        """Returns the name of each safetensors file, with the tensors that the index lists for it, if there is one."""
        if index := self.read_json(INDEX, required=False):
            weight_map = index.get("weight_map")
            if not isinstance(weight_map, dict) or not all(
                isinstance(f, str) and Path(f).name == f for f in weight_map.values()
            ):
                raise CheckpointError(f"{INDEX} has no weight_map from tensors to files of the same folder")
            files: dict[str, set[str]] = {file: set() for file in sorted(set(weight_map.values()))}
            for tensor, file in weight_map.items():
                files[file].add(tensor)
            if SINGLE in files or not (self.path / SINGLE).exists():  # or else the index is from an earlier save
                return files
        if (self.path / SINGLE).exists() or self.remote_header(SINGLE):
            return {SINGLE: set()}
        if unindexed := sorted(self.path.glob("[!.]*.safetensors")):
            return {file.name: set() for file in unindexed}
        pickles = [file.name for kind in ("bin", "pt", "pth") for file in self.path.glob(f"*.{kind}")]
        raise CheckpointError(
            f"{self.repository or self.path} has no safetensors weights. Pickled ones ({min(pickles, default='.bin')}) "
            "can run code, and are never opened; save the model again with transformers"
        )

    def remote_header(self, name: str) -> dict[str, Any] | None:
        """Fetches a safetensors file's header from the hub. Returns None if the hub has no such file."""

        def fetch(repository: str) -> dict[str, Any] | None:
            with suppress(RemoteEntryNotFoundError):
                found = parse_safetensors_file_metadata(repository, name, revision=self.path.name)
                return {tensor: vars(entry) for tensor, entry in found.tensors.items()}
            return None

        return self._from_hub(fetch)

    def download(self, names: Iterable[str]) -> None:
        def fetch(name: str) -> None:
            self._from_hub(partial(hf_hub_download, filename=name, revision=self.path.name, cache_dir=self.cache))

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(fetch, [name for name in names if not (self.path / name).exists()]))

    def _from_hub(self, fetch: Callable[[str], Any]) -> Any:
        """Calls `fetch` with the repository's name, with retries. Returns None for a local folder."""
        if not self.repository:
            return None
        return call_hub(partial(fetch, self.repository), f"the weights of {self.repository!r} are not here")


def _did_you_mean(path: Path) -> str:
    siblings = [str(entry) for entry in path.parent.glob("*/")] if path.parent.is_dir() else []
    return "".join(f" (did you mean {name!r}?)" for name in difflib.get_close_matches(str(path), siblings, 1, 0.9))


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)
