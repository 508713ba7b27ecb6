"""One report for all that is wrong with a checkpoint. Each fault begins with the name of its tensor or file."""

import re
from collections import Counter
from collections.abc import Iterable

from tpu_serve.errors import CheckpointError

CHARACTERS, OF_A_KIND = 1500, 4


def refuse_if(faults: Iterable[str]) -> None:
    """Where not all fit, unlike ones go first, so that a thousand missing experts hide nothing else."""
    kinds, problems, ranks = Counter[str](), Counter[str](), {}
    for fault in dict.fromkeys(faults):
        kind = re.sub(r"\d+", "", fault)
        problem = kind.partition(" ")[2]
        ranks[fault] = (kinds[kind], problems[problem])
        problems[problem] += not kinds[kind]
        kinds[kind] += 1
    shown, room = set(), CHARACTERS
    for fault in sorted(ranks, key=ranks.__getitem__):
        if room > 0 and ranks[fault][0] < OF_A_KIND:
            shown.add(fault)
            room -= len(fault)
    lines = [fault for fault in ranks if fault in shown]
    if len(shown) < len(ranks):
        lines.append(f"and {len(ranks) - len(shown)} more")
    if lines:
        raise CheckpointError("the checkpoint cannot be loaded:\n  " + "\n  ".join(lines))
