"""Python need not destroy its objects at exit, and what the survivors hold is then no leak of ORT's."""

from __future__ import annotations

from dataclasses import replace

from ortprobe.analysis.causes import BLOCKS_OF_A_SESSION, PYTHON_SESSION, PYTHON_SESSIONS
from ortprobe.analysis.holdings import Holding


def _method(holding: Holding) -> str | None:
    """The function of the Python package that made it. The C API's names are capitalised and have no dot."""
    call = holding.outermost
    if call and call.runtime and ("." in call.function or not call.function[:1].isupper()):
        return call.function
    return None


def _may_be_held(holding: Holding, *, session_lives: bool) -> bool:
    method, owner = _method(holding), holding.owner
    if holding.kind != "leak":
        return False
    if not method:
        # Setting a property, such as one of a session's options, is no call that has a name.
        return session_lives and holding.outermost is None and bool(owner and owner.runtime)
    if method.startswith(PYTHON_SESSIONS):
        return session_lives
    return not holding.site.is_handle and bool(owner and owner.runtime)


def _spared(holding: Holding) -> Holding:
    if holding.piled:
        return replace(holding, kind="growth", held_until="exit")
    return replace(holding, kind=None, rate=None)


def spare_survivors(found: list[Holding]) -> tuple[list[Holding], list[Holding]]:
    """The holdings, and those that are leaks unless a surviving session would have released them.

    A session is no handle, but a living one is a great many blocks, where a destroyed one leaves a few.
    """
    blocks = sum(
        h.amount.number for h in found if _method(h) == PYTHON_SESSION and not (h.site.once or h.given_back)
    )
    lives = blocks >= BLOCKS_OF_A_SESSION
    spared = {h: _spared(h) for h in found if _may_be_held(h, session_lives=lives)}
    judged = [h for h in (spared.get(h, h) for h in found) if h.kind or not h.site.is_handle]
    # Where the sessions themselves pile up, so does the memory of each.
    few = not any(h.often and _method(h) == PYTHON_SESSION for h in found)
    return judged, [h for h in spared if lives and (h.site.is_handle or (h.often and few))]
