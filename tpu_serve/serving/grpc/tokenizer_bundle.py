"""Packs the tokenizer as a zip archive, for a gateway that cannot open the model's folder itself."""

import asyncio
import codecs
import hashlib
import io
import zipfile
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from tpu_serve.errors import CheckpointError
from tpu_serve.serving.call import CallError

# Files are named one by one, because a model's folder may hold others that must stay private.
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    *TEMPLATE_FILES,
)
CHUNK_BYTES = 2**20  # A gRPC client accepts messages of up to 4 MiB by default.


class TokenizerBundle:
    """Compresses the files on the first call, off the event loop, and keeps the result for later calls."""

    def __init__(self, chat_template: str | None) -> None:
        self._chat_template, self._lock = chat_template, asyncio.Lock()
        self._chunks: list[GetTokenizerChunk] = []

    async def chunks(self, folder: Path) -> list[GetTokenizerChunk]:
        await asyncio.shield(self._build(folder))  # A client that disconnects must not make the work start over.
        return self._chunks

    async def _build(self, folder: Path) -> None:
        async with self._lock:
            if not self._chunks:
                self._chunks = await asyncio.to_thread(lambda: list(_split(_archive(self._files(folder)))))

    def _files(self, folder: Path) -> dict[str, bytes]:
        try:
            files = {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None
        if "tokenizer.json" not in files:
            raise CallError(HTTPStatus.NOT_FOUND, "the model has no tokenizer.json; give the gateway a tokenizer")
        if self._chat_template:
            files = {name: content for name, content in files.items() if name not in TEMPLATE_FILES}
            files["chat_template.jinja"] = self._chat_template.encode()
        return {name: content.removeprefix(codecs.BOM_UTF8) for name, content in files.items()}


def _archive(files: dict[str, bytes]) -> bytes:
    """Zips the files. Entries carry no modification time, so every replica of a model sends the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _split(archive: bytes) -> Iterator[GetTokenizerChunk]:
    """Splits the archive into chunks. Only the last one carries the digest of the whole archive."""
    for start in range(0, len(archive), CHUNK_BYTES):
        last = start + CHUNK_BYTES >= len(archive)
        digest = hashlib.sha256(archive).hexdigest() if last else ""
        yield GetTokenizerChunk(data=archive[start : start + CHUNK_BYTES], sha256=digest)
