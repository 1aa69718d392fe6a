"""Pure steps that turn the decoded content of one stored format version into that of the next."""

from collections.abc import Callable
from typing import Any

import torch

Content = dict[str, Any]


def _from_version_1(old: Content) -> Content:
    """Version 1 had one row for each sample, and kept a copy of its pass in each tracked stream."""
    passes: list[Content] = []

    def stream(share: Content) -> Content:
        key, origin = share["stream"], None
        first_view = share["origin"] is not None and key[2] == 0
        if share["origin"] is not None:
            finished, source = share["origin"]
            status = "finished" if finished else "running"
            known = {"number": key[0], "source": (*source, False), "status": status}
            origin = next((place for place, each in enumerate(passes) if known.items() <= each.items()), len(passes))
            if origin == len(passes):
                passes.append({**known, "start": 0, "steps": 0, "handed": (0, 0), "filtered": False})
        return {
            **{field: share[field] for field in ("mode", "rows", "padding", "totals", "chunks", "restored")},
            "key": key,
            "samples": share["rows"],
            "covered": share["rows"] if first_view else 0,
            "checksum": share["checksum"] if first_view else 0,
            "marks": [mark for mark in share["marks"] if mark != "targetless"],
            "origin": origin,
            "evidence": _evidence_of_targets(share),
            "scalars": None,
        }

    closed, live = ([stream(share) for share in old[name]] for name in ("closed", "live"))
    for place, origin in enumerate(passes):  # a pass handed out at least what its fullest part received
        parts: dict[Any, tuple[int, int]] = {}
        for each in closed + live:
            if each["origin"] == place:
                count, checksum = parts.get(each["key"][1], (0, 0))
                parts[each["key"][1]] = count + each["covered"], (checksum + each["checksum"]) % 2**64
        origin["handed"] = max(parts.values())
    return {**old, "version": 2, "begun": old["passes"], "passes": passes, "closed": closed, "live": live}


def _evidence_of_targets(share: Content) -> Any:
    """Version 1 told replicas by one checksum: of the targets, or of the values if there were none."""
    if share["evidence"] is None or "targetless" in share["marks"]:
        return None
    return share["evidence"].repeat(2), torch.zeros(3, dtype=torch.float64)


UPGRADES: dict[int, Callable[[Content], Content]] = {1: _from_version_1}
