"""What a front says of its cluster. Any thread may ask."""

from typing import Any

from msgspec import structs

from ekiden.core.routing.policy import Member
from ekiden.front.front import Front

_OTHER_SIDE = {"context_servers": "generation", "generation_servers": "context"}


def cluster_info(front: Front, draining: bool = False) -> dict[str, Any]:
    dispatcher = front.dispatcher
    return {
        "is_ready": not draining and not front.failure and has_minimal_instances(front),
        "current_workers": _sides(front),
        "minimal_instances": structs.asdict(front.minimal_instances),
        "workers": list(map(_describe, _members(front))),
        "unplaced_requests": dispatcher.waiting,
        "moved_requests": dispatcher.moved,
        "local_prefills": dispatcher.router.local_prefills,
        "problems": dict(front.problems),
    }


def has_minimal_instances(front: Front) -> bool:
    return all(len(workers) >= getattr(front.minimal_instances, side) for side, workers in _sides(front).items())


def _members(front: Front) -> list[Member]:
    return list(front.dispatcher.router.members.values())  # in one step, as the event loop may change the dict


def _sides(front: Front) -> dict[str, list[dict[str, str]]]:
    """A worker with the role "both" counts on each side."""
    workers = [{"worker_id": member.id, "role": member.info.role} for member in _members(front) if not member.draining]
    return {side: [one for one in workers if one["role"] != other] for side, other in _OTHER_SIDE.items()}


def _describe(member: Member) -> dict[str, Any]:
    info = structs.asdict(member.info)
    del info["stats"], info["cached_blocks"], info["cache_version"]
    return {
        **info,
        **structs.asdict(member.stats),
        "routed_requests": member.requests,
        "draining": member.draining,
    }
