"""Tokenizes a long text in overlapping windows, so that memory stays bounded and the caller can stop early.

The tokenizers library takes hundreds of bytes for each character of its input. A text cannot simply be cut, because
tokens near a cut depend on what lies beyond it. So each window starts shortly before the previous one ends, and the two
are joined in a stretch, away from both edges, where they have found the same tokens:

    previous window  ...............|.....|=====|...........|
    next window                     |.....|=====|...........................
                                           seam   MARGIN

For BPE this gives the tokens of the whole text. A Unigram model may split a long run of one character differently.
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from operator import itemgetter

import tokenizers

from tpu_serve.errors import RequestError

Span = tuple[int, int, int]  # a token id, and the start and end of its characters in the text

WINDOW, LONGEST_WINDOW, MARGIN = 2**15, 2**18, 2**11  # in characters

# Many tokenizers put a space before their input, which shifts every token in a run of one character. A different
# character in front of the window takes that space.
LEADS = ("", "\n", ".")
STARTS = 3  # the token boundaries to try, since some tokenizers count off digits in threes
NOT_SPACE = re.compile(r"\S")


def spans(core: tokenizers.Tokenizer, text: str) -> Iterator[Span]:
    """Yields the tokens of the text. `core` must have no post-processor, which would trim their offsets."""
    lead, start, done = "", 0, 0
    end = _window_end(text, WINDOW)
    window = _encode(core, text, lead, start, end)
    while end < len(text):
        seam, next_end = (end - MARGIN * 3 // 2, end - MARGIN), _window_end(text, end + WINDOW)
        expected = _between(window, *seam)
        restarts = sorted({span[1] for span in _between(window, end - 2 * MARGIN, seam[0])})[:STARTS]
        for next_start, next_lead in itertools.product(restarts if expected else (), LEADS):
            following = _encode(core, text, next_lead, next_start, next_end)
            if _between(following, *seam) == expected:
                yield from _between(window, done, seam[0])
                window, lead, start, done = following, next_lead, next_start, seam[0]
                break
        else:  # there is no seam here, so the window grows
            if next_end - start > LONGEST_WINDOW:
                raise RequestError(
                    f"the prompt cannot be tokenized: after character {done}, the tokenizer reads "
                    f"{end - done} characters as one unit; shorten that run of characters"
                )
            window = _encode(core, text, lead, start, next_end)
        end = next_end
    yield from _between(window, done, len(text) + 1)


def _window_end(text: str, end: int) -> int:
    """Moves the end past a long run of whitespace, whose tokens can depend on what follows the run."""
    if text[end - MARGIN : end].isspace() and (after := NOT_SPACE.search(text, end, end + WINDOW)):
        return after.start() + MARGIN
    return end


def _encode(core: tokenizers.Tokenizer, text: str, lead: str, start: int, end: int) -> list[Span]:
    (encoding,) = core.encode_batch([lead + text[start:end]])  # unlike `encode`, this lets other threads run
    shift = start - len(lead)
    return [(token, a + shift, b + shift) for token, (a, b) in zip(encoding.ids, encoding.offsets, strict=True)]


def _between(window: list[Span], start: int, end: int) -> list[Span]:
    """Returns the tokens that start in this range of characters."""
    first, last = (bisect.bisect_left(window, place, key=itemgetter(1)) for place in (start, end))
    return window[first:last]
