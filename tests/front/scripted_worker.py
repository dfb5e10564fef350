"""A worker without a model, which starts in no time and whose output a test can choose.

Greedy, it repeats its prompt over and over; with a temperature it draws any id from the seed. A `cache_salt` says what
happens after one round of the prompt: "hold" stalls (a request that was moved here goes on), "error" and "invalid" end
the request that way ("refuse" does so before any token), "poison" kills the worker, and "long step" takes
`LONG_STEP_SEC`. It caches every prompt, and counts a fetch without making one. With a salt from `saying`, it writes
those tokens, several to an update. Each message received is appended to `commands.jsonl` in the model's folder, if that
file exists. While a file `broken` is there, it fails to start.
"""

import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import zmq

from ekiden import curve
from ekiden.core.messages import (
    CacheChanges,
    Cancel,
    Command,
    Failed,
    Finished,
    Hello,
    Launch,
    Ready,
    Scored,
    Started,
    Stats,
    Submit,
    Update,
    WorkerInfo,
)
from ekiden.core.pages import block_keys

COMMAND = (sys.executable, __file__)
BLOCK_TOKENS = 16
LONG_STEP_SEC = 3
SAY, TOKENS_SAID_AT_ONCE = "say ", 3


def saying(tokens):
    return SAY + "".join(chr(0x100 + token) for token in tokens)


def scored(token, top):
    """The token is second; the last of the likeliest is impossible."""
    return Scored(-1.0 - token / 1024, 2, [token + 1, token, 7][:top], [-0.5, -1.0 - token / 1024, float("-inf")][:top])


def describe(launch, stats, **fields):
    options = launch.options
    context = options.max_seq_len or launch.spec.context_length
    longest = min(context, options.kv_cache_config.max_tokens or context)
    return WorkerInfo(
        id=f"scripted-{os.getpid()}",
        pid=os.getpid(),
        device="cpu",
        device_name="none",
        kernels="reference",
        dtype="float32",
        cpu_threads=1,
        tokens_per_block=BLOCK_TOKENS,
        pages=longest // BLOCK_TOKENS,
        context_length=context,
        max_seq_len=longest,
        max_prompt_len=longest if options.enable_chunked_prefill else min(longest, options.max_num_tokens),
        stats=stats,
        role=launch.role,
        **fields,
    )


class Script:
    def __init__(self, launch, tcp_port):
        self.launch, self.tcp_port = launch, tcp_port
        self.stats = Stats(reloaded_tokens=3, drafted_tokens=2, accepted_tokens=1, pool_shares={"512": 0.6})
        self.fronts = {}  # by address: whether it follows the cache
        self.running = {}  # (front, id): (submit, tokens sent)
        self.held = set()
        self.cache, self.cache_version, self.stored = set(), 0, []

    def obey(self, front, command):
        """Returns the answer, if there is one."""
        match command:
            case Hello(follow_cache):
                self.fronts[front] = follow_cache
                cache = {"cached_blocks": list(self.cache), "cache_version": self.cache_version} if follow_cache else {}
                return describe(self.launch, self.stats, tcp_port=self.tcp_port, **cache)
            case Cancel(id):
                self.running.pop((front, id), None)
                self.held.discard((front, id))
            case Submit():
                self.running[front, command.id] = (command, len(command.tokens) - command.prompt_len)
        return None

    def forget(self, front):
        del self.fronts[front]
        for id in [id for owner, id in [*self.running, *self.held] if owner == front]:
            self.obey(front, Cancel(id))

    def step(self):
        updates = {front: Update(self.stats) for front in self.fronts}
        for key, (submit, position) in list(self.running.items())[: self.launch.options.max_batch_size]:
            del self.running[key]
            if position == submit.prompt_len == len(submit.tokens) and submit.cache_salt == "hold":
                self.held.add(key)
                continue
            end = position + (TOKENS_SAID_AT_ONCE if submit.cache_salt.startswith(SAY) else 1)
            reasons = (self.extend(submit, at, updates[key[0]]) for at in range(position, end))
            if reason := next(filter(None, reasons), None):
                updates[key[0]].finished.append(Finished(submit.id, reason, f"scripted {reason}"))
            else:
                self.running[key] = (submit, end)
        self.stats.running = len(self.running) + len(self.held)
        self.stats.generated_tokens += sum(len(update.tokens) for update in updates.values())
        if self.stored:
            self.cache_version += 1
            changes, self.stored = CacheChanges(self.cache_version, self.stored, []), []
            for front in filter(self.fronts.get, updates):
                updates[front].cache_changes = changes
        return updates

    def start(self, submit, update):
        prompt, top = submit.tokens[: submit.prompt_len], submit.sampling.prompt_logprobs
        cached_tokens, transfer_ms = (len(prompt) - 1, 3.0) if submit.fetch else (len(prompt) // 2, 0.0)
        update.started.append(Started(submit.id, cached_tokens, 1.0, 2.0, transfer_ms))
        if top is not None:
            update.prompt_scores.append((submit.id, [scored(token, top) for token in prompt[1:]]))
        keys = block_keys(prompt, submit.cache_salt, BLOCK_TOKENS)
        new = [key for key in keys if key not in self.cache]
        self.stats.reused_tokens += (len(keys) - len(new)) * BLOCK_TOKENS
        self.stats.fetched_tokens += len(new) * BLOCK_TOKENS if submit.fetch else 0
        self.cache.update(new)
        self.stored += new

    def extend(self, submit, position, update):
        sampling, length = submit.sampling, submit.prompt_len
        if submit.cache_salt == "refuse":
            return "invalid"
        if position == len(submit.tokens) - length:
            self.start(submit, update)
        if sampling.max_tokens == 0:
            return "length"
        if position == length and submit.cache_salt in ("error", "invalid"):
            return submit.cache_salt
        if position == length and submit.cache_salt == "poison":
            os._exit(9)
        if position == length and submit.cache_salt == "long step":
            time.sleep(LONG_STEP_SEC)
        token = submit.tokens[position % length]
        if submit.cache_salt.startswith(SAY):
            token = ord(submit.cache_salt[len(SAY) + position]) - 0x100
        elif sampling.temperature:
            token = random.Random(f"{sampling.seed} {position}").randrange(self.launch.spec.vocab_size)
        if token in sampling.stop_token_ids and position < sampling.min_tokens:
            token = 100
        if sampling.logprobs is not None:
            update.scores[len(update.tokens)] = scored(token, sampling.logprobs)
        update.ids.append(submit.id)
        update.tokens.append(token)
        return "stop" if token in sampling.stop_token_ids else "length" if position + 1 == sampling.max_tokens else None


def bind(socket, launch):
    """Returns the TCP port, or 0."""
    socket.bind(f"ipc://{launch.socket_path}")
    if not (launch.peering and launch.peering.host):
        return 0
    curve.guard_server(socket, launch.peering.key)
    return socket.bind_to_random_port(f"tcp://{launch.peering.host}")


def serve(launch):
    def send(front, reply):
        try:
            socket.send_multipart([front, msgspec.msgpack.encode(reply)])
        except zmq.ZMQError:
            script.forget(front)

    socket = zmq.Context().socket(zmq.ROUTER)
    socket.sndhwm, socket.router_mandatory = 0, 1
    script, log = Script(launch, bind(socket, launch)), Path(launch.folder, "commands.jsonl")
    poller = zmq.Poller()
    poller.register(socket, zmq.POLLIN)
    poller.register(0, zmq.POLLIN)
    print(msgspec.json.encode(Ready(script.tcp_port)).decode(), flush=True)
    while 0 not in dict(poller.poll(0 if script.running else None)):
        while socket.poll(0):
            front, message = socket.recv_multipart()
            commands = msgspec.msgpack.decode(message, type=list[Command])
            script.fronts.setdefault(front, False)
            if log.exists():
                with log.open("ab") as file:
                    file.write(msgspec.json.encode(commands) + b"\n")
            for command in commands:
                if answer := script.obey(front, command):
                    send(front, answer)
        for front, update in script.step().items():
            send(front, update)


def main(launch):
    if Path(launch.folder, "broken").exists():
        print(msgspec.json.encode(Failed("the model is broken")).decode(), flush=True)
    else:
        serve(launch)
    with suppress(OSError):
        os.unlink(launch.socket_path)
        os.rmdir(os.path.dirname(launch.socket_path))


def run():
    if line := sys.stdin.readline():
        main(msgspec.json.decode(line, type=Launch))
    os._exit(0)


if __name__ == "__main__":
    run()
