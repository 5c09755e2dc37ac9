"""Random sets of paths that share prefixes."""

import tiny
from hypothesis import strategies as st

from skyrl_train.packing import TokenSequence

# Few distinct ids, so that paths also coincide by chance. The end-of-turn id, which pads too, is among them.
_IDS = st.sampled_from([tiny.EOS, 5, 6, 7])


@st.composite
def paths(draw, most=7):
    sequences, drawn = [[]], []
    for _ in range(draw(st.integers(1, most))):
        stem = draw(st.sampled_from(sequences))
        stem = stem[: draw(st.integers(0, len(stem)))]
        ids = stem + draw(st.lists(_IDS, min_size=max(0, 2 - len(stem)), max_size=9))
        sequences.append(ids)
        drawn.append(TokenSequence(ids, sorted(draw(st.sets(st.integers(1, len(ids) - 1), min_size=1)))))
    return drawn
