"""Measures n-gram speculative decoding on editing tasks, on the CPU: `python benchmarks/speculation.py`.

An engine with drafts and one without take turns on each task, decoding greedily, and each one's best round counts. The
time covers the whole request, but the prompt comes from the prefix cache. The last task copies nothing from its prompt,
so it shows what drafting can cost.
"""

import argparse
import os
import time

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

from tpu_serve import LLM, SamplingParams

DRAFTS = {"method": "ngram", "num_speculative_tokens": 11, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
CODE = '''def read_readings(path):
    """Returns the gauge's readings, as pairs of hours and metres."""
    data = []
    with open(path) as file:
        for line in file:
            if line.startswith("#") or not line.strip():
                continue
            hours, metres = line.split(",")
            data.append((float(hours), float(metres)))
    if not data:
        raise ValueError(f"{path} has no readings")
    return sorted(data)'''
PROSE = (
    "The harbour dries out twice a day, and at low water the boats lie on there sides in the mud. Six hours later "
    "there are four metres over the same ground. When the wind blows from the sea, the water rises higher then the "
    "tables say, and the people in the lowest street carry their furniture upstairs. The council has promised a new "
    "wall every year since the great flood, but it's plans are still lying in a drawer at the town hall."
)
TASKS = {
    "rename in code": f"Rename the variable data to readings. Reply with the code only.\n\n```python\n{CODE}\n```",
    "correct prose": f"Correct the spelling mistakes, and change nothing else. Reply with the text only.\n\n{PROSE}",
    "write freely": "Why are there two tides a day?",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=DRAFTS["num_speculative_tokens"], help="the maximum draft length")
    arguments = parser.parse_args()
    engines = [
        LLM(arguments.model, quantization="int8", speculative_config=drafts, use_tqdm_on_load=False)
        for drafts in (None, DRAFTS | {"num_speculative_tokens": arguments.tokens})
    ]

    def run(llm: LLM, task: str) -> tuple[float, list[int]]:
        start, params = time.perf_counter(), SamplingParams(temperature=0, max_tokens=128)
        (result,) = llm.chat([{"role": "user", "content": task}], params, use_tqdm=False)
        return len(result.outputs[0].token_ids) / (time.perf_counter() - start), result.outputs[0].token_ids

    print(f"{'tokens/s':16}{'plain':>8}{'drafts':>8}{'ratio':>8}{'tokens':>8}{'same output':>13}")
    for name, task in TASKS.items():
        _, *rounds = ([run(llm, task) for llm in engines] for _ in range(1 + arguments.rounds))
        (plain, tokens), (drafting, draft_ids) = map(max, zip(*rounds, strict=True))
        print(f"{name:16}{plain:8.1f}{drafting:8.1f}{drafting / plain:8.2f}{len(tokens):8}{tokens == draft_ids!s:>13}")


if __name__ == "__main__":
    main()
