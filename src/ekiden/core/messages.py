"""Everything that passes between a front and a worker.

Starting: the launcher runs `python -m ekiden.worker` and writes one `Launch` as a line of JSON to its stdin. The
worker answers on stdout with lines of `Loading`, then one `Ready` or `Failed`. It exits when its stdin closes, and
removes the folder that holds its socket.

Serving: a front connects a ZeroMQ DEALER to the worker's ROUTER and sends MessagePack lists of commands, `Hello`
first. Each `Hello` is answered by a `WorkerInfo`; an `Update` follows every step or other change. When a connection
ends, the worker drops its requests. Other workers use the same socket for `ekiden.core.handoff.messages`.
"""

from typing import Literal

from msgspec import Struct

from ekiden.core.config import Options
from ekiden.core.spec import ModelSpec
from ekiden.core.spec.drafter import DrafterSpec

MAX_TOP_LOGPROBS = 20
DEFAULT_PRIORITY = 0.5


Role = Literal["context", "generation", "both"]


class Peering(Struct, kw_only=True):
    """How a worker that has peers can be reached, beside its private socket."""

    host: str | None = None  # the address to listen on over TCP, at a port that `WorkerInfo` gives
    key: str | None = None  # the cluster key, which then guards every TCP connection, made or taken


class Share(Struct, frozen=True):
    """This worker is number `index` of `count` that were launched to divide the machine between them."""

    index: int = 0
    count: int = 1


class Launch(Struct):
    folder: str
    spec: ModelSpec
    options: Options
    socket_path: str
    log_level: int
    role: Role = "both"
    share: Share = Share()
    peering: Peering | None = None
    tokenizer_file: str | None = None  # its tokenizer.json, which grammars need
    drafter: DrafterSpec | None = None
    # Set by rank 0 for the ranks that it starts.
    rank: int = 0
    line_fd: int = -1


class Loading(Struct, tag=True):
    stage: str
    done: int
    total: int


class Ready(Struct, tag=True):
    tcp_port: int = 0  # as in `WorkerInfo`


class Failed(Struct, tag=True):
    message: str


StartupReport = Loading | Ready | Failed


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to choose tokens and when to stop, with every default already resolved by the front.

    The raw logits pass through these in order: repetition penalty (tokens of prompt and output); presence and
    frequency penalties (tokens of the output) and bias; grammar; temperature; top-k; top-p of what top-k left; min-p.
    """

    max_tokens: int  # 0 only scores the prompt
    min_tokens: int = 0  # until then no stop token can be drawn
    stop_token_ids: tuple[int, ...] = ()  # the model's EOS ids included
    seed: int = 0  # 0 <= seed < 2**64
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: str | None = None  # in llguidance's form, for the whole output; a stop token may follow where it is met
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None


class Hello(Struct, tag=True):
    follow_cache: bool = False  # whether to send `WorkerInfo.cached_blocks` and `Update.cache_changes`


class Peer(Struct, frozen=True):
    id: str  # new with every start of a worker
    address: str  # ipc://... or tcp://host:port


class FetchOrder(Struct, frozen=True):
    """Take the whole blocks that are not cached here from a peer, which computes what it lacks."""

    peer: Peer
    max_tokens: int | None = None  # take none past this position
    max_local_tokens: int = 0  # take none if no more than this many tokens are uncached


class Submit(Struct, tag=True):
    """A request. Tokens past `prompt_len` are output that the front already has, and count toward `max_tokens`."""

    id: int  # never reused by a front
    tokens: list[int]
    prompt_len: int
    sampling: Sampling
    priority: float = DEFAULT_PRIORITY  # from 0 to 1; higher runs first
    cache_salt: str = ""
    fetch: FetchOrder | None = None


class Cancel(Struct, tag=True):
    """Drop a request. No `Finished` follows, but updates that were already sent may still name it."""

    id: int


class PeerLost(Struct, tag=True):
    """The front has given up on this worker, so fetches from it need not wait for their deadlines."""

    id: str
    unreachable: bool = False  # the reader's own line has failed, so fronts may go on naming this peer


Command = Hello | Submit | Cancel | PeerLost


class Stats(Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    pages_held: int = 0
    computed_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    overlapped_steps: int = 0
    fetched_tokens: int = 0
    missed_fetches: int = 0  # that ended with the reader computing instead
    reloaded_tokens: int = 0  # from the host or disk tier; they count as reused too
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pool_shares: dict[str, float] = {}  # of the pages held, now or last, by attention window


class WorkerInfo(Struct, tag=True, kw_only=True):
    id: str
    pid: int
    device: str  # "cpu" or "cuda:N"
    device_name: str
    kernels: str
    dtype: str
    cpu_threads: int
    tokens_per_block: int
    pages: int
    context_length: int  # the model's, or the option `max_seq_len`
    max_seq_len: int  # the context length, cut to what the pool holds; prompt and output together
    max_prompt_len: int  # `max_seq_len`, cut to one step's tokens if chunked prefill is off
    stats: Stats
    role: Role = "both"
    tcp_port: int = 0  # 0 if it does not listen over TCP
    cached_blocks: list[int] = []  # by `ekiden.core.pages.block_keys`
    cache_version: int = 0


class CacheChanges(Struct, array_like=True):
    """What turns the cached blocks of version `version - 1` into those of `version`. The two lists are disjoint."""

    version: int
    stored: list[int]
    removed: list[int]


class Scored(Struct, array_like=True):
    """One position under the raw distribution: its token's logprob and rank (from 1), and the likeliest tokens."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class Finished(Struct, array_like=True):
    """With "stop", the request's last token is the stop token. "invalid" and "error" come with a message."""

    id: int
    reason: Literal["stop", "length", "invalid", "error"]
    message: str = ""


class Started(Struct, array_like=True):
    """Sent once a request's prompt is done: with its first token, or with its end if `max_tokens` is 0."""

    id: int
    cached_tokens: int
    queue_ms: float
    prefill_ms: float
    transfer_ms: float = 0.0  # the part of a fetch that did not overlap the peer's prefill


class Update(Struct, tag=True, omit_defaults=True):
    """What one step did for one front's requests, to be read in the order of the fields."""

    stats: Stats
    prompt_scores: list[tuple[int, list[Scored]]] = []  # (id, the next positions, starting from the second token)
    started: list[Started] = []
    ids: list[int] = []
    tokens: list[int] = []  # tokens[i] belongs to request ids[i]
    scores: dict[int, Scored] = {}  # by index into `tokens`, for requests that asked for logprobs
    finished: list[Finished] = []
    cache_changes: CacheChanges | None = None


Reply = WorkerInfo | Update
