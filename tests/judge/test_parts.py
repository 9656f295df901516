"""Which causes are only a part of another, where no program shows that at will."""

import pytest
from support.evidence import ORT, PLUGIN, Groups, unnamed_stacks

from ortprobe.judge.causes import HANDLE_PARTS, HEAP_PARTS
from ortprobe.judge.evidence import Amount, Call, Group, Site, Snapshot
from ortprobe.judge.verdict import Observation, SiteVerdict

LOADING, OTHER_LOADING, RUNNING = 1, 2, 3


def leak(site, evidence, shape=None):
    return SiteVerdict(0, Group(site), "leak", evidence, Amount(30, 0), shape)


def is_part(rules, head, part):
    seen = Observation(Groups(), unnamed_stacks(), Snapshot(), "watch", "exited")
    return any(belongs(head, part, seen) for belongs in rules)


@pytest.mark.parametrize(
    ("pool", "owner", "evidence", "shape", "expected"),
    [
        (LOADING, ORT, "rising", "more", True),
        (OTHER_LOADING, ORT, "rising", "more", False),
        (LOADING, PLUGIN, "rising", "more", False),
        (LOADING, ORT, "lost", "more", False),
        (LOADING, ORT, "rising", None, False),
    ],
    ids=["their threads'", "another pool's", "a kernel's", "lost", "of one session"],
)
def test_what_the_threads_of_piled_up_sessions_take_is_theirs(pool, owner, evidence, shape, expected):
    sessions = Site("OrtSession", "CreateSession", call=Call("CreateSession", LOADING, runtime=ORT))
    run = Call("Run", RUNNING, runtime=ORT, subject=OTHER_LOADING)
    heap = Site("heap", "new", call=run, native=((owner, 0),), pool=pool)
    assert is_part(HEAP_PARTS, leak(sessions, "rising", shape), leak(heap, evidence, "more")) == expected


@pytest.mark.parametrize(
    ("language", "subject", "expected"),
    [("rust", LOADING, True), ("rust", OTHER_LOADING, False), ("java", LOADING, False)],
)
def test_in_rust_forgotten_outputs_keep_their_session_open(language, subject, expected):
    session = Site("OrtSession", "CreateSession", call=Call("CreateSession", LOADING, language=language))
    outputs = Site("OrtValue", "Run", call=Call("Run", RUNNING, subject=subject, language=language))
    assert is_part(HANDLE_PARTS, leak(outputs, "lost", "more"), leak(session, "outstanding")) == expected
