"""Tests what gateways read from a server besides completions: the tokenizer and the KV cache's settings."""

import asyncio
import codecs
import hashlib
import io
import random
import shutil
import zipfile

import pytest
from servers import METADATA, PROMPT
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.common_pb2 import GetTokenizerRequest
from transformers import PreTrainedTokenizerFast

from tpu_serve.serving.call import CallError
from tpu_serve.serving.grpc.tokenizer_bundle import TokenizerBundle

MESSAGES = [{"role": "user", "content": PROMPT}]


def unpack(chunks, folder):
    """Checks the stream as the SMG gateway does, and returns the names of its files."""
    data = b"".join(chunk.data for chunk in chunks)
    assert [chunk.sha256 for chunk in chunks] == [""] * (len(chunks) - 1) + [hashlib.sha256(data).hexdigest()]
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        archive.extractall(folder)
        return set(archive.namelist())


def test_a_gateway_can_build_the_servers_tokenizer(server, tmp_path):
    names = unpack(list(server.vllm.GetTokenizer(GetTokenizerRequest(), metadata=METADATA)), tmp_path)
    assert {"tokenizer.json", "tokenizer_config.json", "config.json"} <= names
    rebuilt = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    served = server.http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"]
    assert rebuilt.encode(rebuilt.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)) == served


def test_a_large_bundle_has_the_servers_template_and_no_other_files(qwen, tmp_path):
    folder = shutil.copytree(qwen.folder, tmp_path / "model")
    (folder / "credentials.json").write_text("{}")
    (folder / "chat_template.json").write_text('{"chat_template": "the model\'s"}')
    (folder / "preprocessor_config.json").write_text(f'{{"padding": "{random.Random(0).randbytes(5 << 20).hex()}"}}')
    (folder / "tokenizer.json").write_bytes(codecs.BOM_UTF8 + (folder / "tokenizer.json").read_bytes())
    chunks = asyncio.run(TokenizerBundle("Given: {{ messages[0].content }}").chunks(folder))
    assert len(chunks) > 1
    assert max(chunk.ByteSize() for chunk in chunks) < 4 << 20  # a gRPC client's default limit
    assert unpack(chunks, tmp_path / "gateway").isdisjoint({"credentials.json", "model.safetensors"})
    rebuilt = PreTrainedTokenizerFast.from_pretrained(tmp_path / "gateway")
    assert rebuilt.apply_chat_template(MESSAGES, tokenize=False) == f"Given: {PROMPT}"
    assert not (tmp_path / "gateway" / "chat_template.json").exists()


def test_a_model_without_a_tokenizer_has_no_bundle(tmp_path):
    with pytest.raises(CallError, match=r"no tokenizer\.json"):
        asyncio.run(TokenizerBundle(None).chunks(tmp_path))


def test_the_endpoint_picker_can_read_the_size_of_the_cache(server):
    block_size = server.vllm.GetServerInfo(vllm.GetServerInfoRequest(), metadata=METADATA).block_size
    tokens = server.vllm.GetLoads(vllm.GetLoadsRequest(), metadata=METADATA).loads[0].max_total_num_tokens
    assert server.metric("cache_config_info", block_size=str(block_size), num_gpu_blocks=str(tokens // block_size)) == 1
