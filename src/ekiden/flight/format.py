"""The layout of a flight record, little-endian throughout:

    header   `PREFIX`, then `Header` as JSON, padded with zeros to `HEADER_BYTES`
    ring     `slots` times `EVENT`; event n, counted from 1, is in slot n % slots
    ending   text padded with zeros: a line on how the process ended, then its stacks

Later releases must open these files. Kinds and header fields may be added, as a reader skips those that it does not
know. Any other change needs a new `VERSION`, and a reader that still takes the old one.
"""

import struct
from enum import IntEnum

import msgspec

MAGIC, VERSION, SUFFIX = b"EKIDENFR", 1, ".flight"
PREFIX = struct.Struct("<8sII")  # magic, version, slots
HEADER_BYTES, ENDING_BYTES = 4096, 65536

# Number, monotonic nanoseconds, kind, step, four values, a name, and the number again: if the two differ, it is torn.
EVENT = struct.Struct("<QqIq4I12sQ")
# The same without values and name, which is quicker to write.
BARE_EVENT = struct.Struct("<QqIq28xQ")


class Header(msgspec.Struct, kw_only=True):
    process: str  # "front" or "worker"
    pid: int
    started_ns: int  # by the monotonic clock, which the processes of a machine share
    started_unix_ns: int
    rank: int = 0
    id: str = ""
    role: str = ""
    device: str = ""


class Kind(IntEnum):
    # Phases of a worker. Each lasts until the next one begins.
    START = 1  # named by its stage
    IDLE = 2
    RECEIVE = 3
    SCHEDULE = 4
    PREPARE = 5  # with COMPUTE, for a back end that blocks
    COMPUTE = 6
    FORWARD = 7  # with SAMPLE, for one that only launches work
    SAMPLE = 8
    WAIT = 9
    COMMIT = 10
    SEND = 11
    # Facts of a step.
    BATCH = 32
    PREEMPTED = 33
    # Transfers, named by the worker that reads.
    ASK = 64
    OFFER = 65
    READ = 66
    READ_ENDED = 67
    RELEASE = 68
    VERDICT = 69
    MISS = 70
    # What a front saw, named by the worker.
    JOINED = 96
    LOST = 97
    # The last event of a process that knew of its end.
    ENDED = 128


PHASES = frozenset(kind for kind in Kind if kind < Kind.BATCH)
TRANSFERS = frozenset(kind for kind in Kind if Kind.ASK <= kind < Kind.JOINED)

# What the values mean.
FIELDS: dict[Kind, tuple[str, ...]] = {
    Kind.BATCH: ("sequences", "tokens", "pages_held", "waiting"),
    Kind.PREEMPTED: ("preempted",),
    Kind.ASK: ("fetch",),
    Kind.OFFER: ("fetch", "pages"),
    Kind.READ: ("fetch", "pages"),
    Kind.READ_ENDED: ("fetch", "succeeded"),
    Kind.RELEASE: ("fetch",),
    Kind.VERDICT: ("fetch", "held"),
    Kind.MISS: ("fetch",),
    Kind.JOINED: ("pid",),
    Kind.LOST: ("moved_requests",),
}
