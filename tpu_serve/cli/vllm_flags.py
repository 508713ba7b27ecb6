"""Flags of `vllm serve` that tpu-serve does not have. Each is ignored with a reason, or refused with an alternative."""

import argparse
import logging
from typing import Any

logger = logging.getLogger(__name__)

# Maps flags to the reason why they are ignored. In both tables, a flag that ends in = takes a value, and any other flag
# also has a --no- form.
IGNORED = {
    "--swap-space=": "a preempted sequence is recomputed, never swapped out",
    "--max-seq-len-to-capture= --max-cudagraph-capture-size=": "there are no CUDA graphs to capture",
    "--enforce-eager --compilation-config= -O=": "XLA always compiles the whole step",
    "--trust-remote-code": "a model's own code is never run",
    "--distributed-executor-backend= --worker-use-ray": "each host is one process; see --num-processes",
    "--disable-custom-all-reduce": "XLA does the collectives",
    "--enable-chunked-prefill": "prompts are always cut into steps of --max-num-batched-tokens",
    "--num-scheduler-steps=": "each step is scheduled on its own; see --async-scheduling",
    "--scheduling-policy=": "each request gets a fair share of the engine",
    "--guided-decoding-backend=": "structured outputs always go through llguidance",
    "--enable-reasoning": "--reasoning-parser is enough",
    "--enable-prompt-tokens-details": "usage always has the cached tokens",
    "--disable-log-stats --disable-uvicorn-access-log --uvicorn-log-level=": "the log has no such lines; see /metrics",
    "--api-server-count= --disable-frontend-multiprocessing": "the server is one process",
    "--mm-processor-cache-gb= --disable-mm-preprocessor-cache": "the prefix cache is the only one for images",
    "--mm-encoder-tp-mode=": "the vision tower is split as the decoder is",
    "--model-impl=": "each family has one implementation",
    "--headless": "only the host with --process-id 0 serves",
    "--grpc": "gRPC is always served, on --grpc-port",
    "--device=": "JAX finds the devices; JAX_PLATFORMS chooses among them",
}
# Maps flags to the values that are accepted because they change nothing, and to the advice given for any other value.
REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "--nnodes=": (("1",), "use --num-processes"),
    "--node-rank=": (("0",), "use --process-id"),
    "--master-addr= --master-port=": ((), "use --coordinator-address"),
    "--data-parallel-size= -dp=": (("1",), "run a server for each replica"),
    "--cpu-offload-gb=": (("0",), "use --quantization, or more devices"),
    "--enable-lora --lora-modules=": ((), "merge the adapter into the checkpoint"),
    "--speculative-model= --num-speculative-tokens=": ((), "use --speculative-config, with the method ngram"),
    "--profiler-config=": ((), "use --profile-dir"),
    "--enable-return-routed-experts": ((), "only the Python API returns them"),
    "--calculate-kv-scales": ((), "an FP8 cache uses the checkpoint's scales, or else 1"),
    "--kv-transfer-config=": ((), "run prefill and decode on the same server"),
    "--allowed-local-media-path=": ((), "requests cannot name the server's files; send data URLs"),
    "--tokenizer=": ((), "put the tokenizer's files into the model's folder"),
    "--tokenizer-mode=": (("auto", "hf"), "the model's tokenizer.json is used"),
    "--hf-overrides= --rope-scaling= --rope-theta=": ((), "edit config.json in a copy of the model's folder"),
    "--hf-token=": ((), "set HF_TOKEN, which other users of the machine cannot see"),
    "--task= --runner=": (("auto", "generate"), "this server only generates text"),
    "--max-logprobs=": (("20",), "the limit is 20"),
    "--chat-template-content-format=": (("auto", "string"), "templates get each content as a string"),
    "--tool-parser-plugin= --middleware=": ((), "no code is loaded at run time; see --tool-call-parser"),
    "--ssl-cert-reqs=": ((), "client certificates are required exactly when --ssl-ca-certs is given"),
    "--uds= --root-path=": ((), "put a proxy in front of --host and --port"),
    "--additional-config=": ((), "each setting has a flag; see --quantization and --tensor-parallel-size"),
    "--config=": ((), "give the file's settings as flags"),
}
# Values of vLLM's --quantization that name a checkpoint's format. They are ignored, since its config gives the format.
CHECKPOINT_FORMATS = (
    "compressed-tensors",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "moe_wna16",
    "auto-round",
    "modelopt",
    "fbgemm_fp8",
)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the ignored and the refused flags to the parser, hidden from --help."""
    parser.set_defaults(ignored=())
    for table, action in ((IGNORED, _Ignore), (REFUSED, _Refuse)):
        for flags, explanation in table.items():
            for flag in flags.split():
                name, takes_value, _ = flag.partition("=")
                names = [name] if takes_value else [name, f"--no-{name[2:]}"]
                hidden: dict[str, Any] = {"dest": argparse.SUPPRESS, "help": argparse.SUPPRESS}
                parser.add_argument(
                    *names, action=action, nargs=None if takes_value else 0, const=explanation, **hidden
                )


def report_ignored(arguments: argparse.Namespace) -> None:
    """Logs a warning for each ignored flag, and drops a --quantization that only names a checkpoint's format."""
    for flag, reason in dict(arguments.ignored).items():
        logger.warning("%s is ignored: %s.", flag, reason)
    if getattr(arguments, "quantization", None) in CHECKPOINT_FORMATS:
        logger.warning("--quantization %s is ignored: a checkpoint's format is in its config.", arguments.quantization)
        del arguments.quantization


class _Ignore(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: Any = None) -> None:
        namespace.ignored += ((flag, self.const),)


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: Any = None) -> None:
        accepted, alternative = self.const
        if value not in accepted and not flag.startswith("--no-"):
            other_than = f" with a value other than {' or '.join(accepted)}" if accepted else ""
            parser.error(f"{flag} is not supported{other_than}; {alternative}")
