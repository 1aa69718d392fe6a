"""No drawn program is silently wrong or hangs, and none that the manual calls correct gets a warning.

`EXACTMETRICS_PROGRAMS=100000` draws that many; `EXACTMETRICS_FIRST_SEED` says where to start.
"""

import os
from collections import Counter

import pytest

from tests.loops.programs import Program

FIRST = int(os.environ.get("EXACTMETRICS_FIRST_SEED", 0))
PROGRAMS = int(os.environ.get("EXACTMETRICS_PROGRAMS", 800))


def verdict(program):
    right, complaints = program.outcome()
    if program.is_correct():
        return (
            "right" if right and not complaints else f"FAULT: a correct program got {complaints[:1] or 'a wrong value'}"
        )
    return "loud" if complaints else "right by luck" if right else "FAULT: silently wrong"


def test_every_program_is_right_or_loud():
    verdicts = {seed: verdict(Program.draw(seed)) for seed in range(FIRST, FIRST + PROGRAMS)}
    faults = [f"{found}: {Program.draw(seed)}" for seed, found in verdicts.items() if found.startswith("FAULT")]
    assert not faults, f"{len(faults)} programs, such as\n" + "\n".join(faults[:10])
    counts = Counter(verdicts.values())
    print(dict(counts))
    assert min(counts["right"], counts["loud"]) > PROGRAMS / 4


@pytest.mark.parametrize("seed", [9219, 9290, 68321, 92164])
def test_rare_programs_that_longer_searches_found(seed):
    assert verdict(Program.draw(seed)) in ("right", "loud")
