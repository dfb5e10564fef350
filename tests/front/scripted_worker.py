"""A worker without a model, which starts in no time and whose output a test can choose.

Greedy, it repeats its prompt over and over; with a temperature it draws any id from the seed. A `cache_salt` of "hold"
stalls after one round of the prompt, and "error" or "invalid" end the request that way after it. Each message received
is appended to `commands.jsonl` in the model's folder, if that file exists.
"""

import os
import random
import sys
from pathlib import Path

import msgspec
import zmq

from ekiden.core.messages import (
    Cancel,
    Command,
    Finished,
    Hello,
    Launch,
    Ready,
    Scored,
    Started,
    Stats,
    Update,
    WorkerInfo,
)

COMMAND = (sys.executable, __file__)


def scored(token, top):
    """The token is second; the last of the likeliest is impossible."""
    return Scored(-1.0 - token / 1024, 2, [token + 1, token, 7][:top], [-0.5, -1.0 - token / 1024, float("-inf")][:top])


def describe(launch, stats):
    options = launch.options
    context = options.max_seq_len or launch.spec.context_length
    longest = min(context, options.kv_cache_config.max_tokens or context)
    return WorkerInfo(
        id="scripted",
        pid=os.getpid(),
        device="cpu",
        device_name="none",
        kernels="reference",
        dtype="float32",
        cpu_threads=1,
        tokens_per_block=16,
        pages=longest // 16,
        context_length=context,
        max_seq_len=longest,
        max_prompt_len=longest if options.enable_chunked_prefill else min(longest, options.max_num_tokens),
        stats=stats,
    )


class Script:
    def __init__(self, launch):
        self.launch = launch
        self.stats = Stats()
        self.running = {}  # id: (submit, tokens sent)
        self.held = set()

    def step(self):
        update = Update(self.stats)
        for id, (submit, position) in list(self.running.items())[: self.launch.options.max_batch_size]:
            del self.running[id]
            if position == submit.prompt_len and submit.cache_salt == "hold":
                self.held.add(id)
            elif reason := self.extend(submit, position, update):
                update.finished.append(Finished(id, reason, f"scripted {reason}"))
            else:
                self.running[id] = (submit, position + 1)
        self.stats.running = len(self.running) + len(self.held)
        self.stats.generated_tokens += len(update.tokens)
        return update

    def extend(self, submit, position, update):
        sampling, prompt = submit.sampling, submit.tokens
        if position == 0:
            update.started.append(Started(submit.id, len(prompt) // 2, 1.0, 2.0))
            if sampling.prompt_logprobs is not None:
                update.prompt_scores.append((submit.id, [scored(t, sampling.prompt_logprobs) for t in prompt[1:]]))
        if sampling.max_tokens == 0:
            return "length"
        if position == len(prompt) and submit.cache_salt in ("error", "invalid"):
            return submit.cache_salt
        token = prompt[position % len(prompt)]
        if sampling.temperature:
            token = random.Random(f"{sampling.seed} {position}").randrange(self.launch.spec.vocab_size)
        if token in sampling.stop_token_ids and position < sampling.min_tokens:
            token = 100
        if sampling.logprobs is not None:
            update.scores[len(update.tokens)] = scored(token, sampling.logprobs)
        update.ids.append(submit.id)
        update.tokens.append(token)
        return "stop" if token in sampling.stop_token_ids else "length" if position + 1 == sampling.max_tokens else None


def serve(launch):
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.sndhwm = 0
    socket.bind(f"ipc://{launch.socket_path}")
    poller = zmq.Poller()
    poller.register(socket, zmq.POLLIN)
    poller.register(0, zmq.POLLIN)
    print(msgspec.json.encode(Ready()).decode(), flush=True)
    script, log = Script(launch), Path(launch.folder, "commands.jsonl")
    while 0 not in dict(poller.poll(0 if script.running else None)):
        while socket.poll(0):
            front, message = socket.recv_multipart()
            commands = msgspec.msgpack.decode(message, type=list[Command])
            if log.exists():
                with log.open("ab") as file:
                    file.write(msgspec.json.encode(commands) + b"\n")
            for command in commands:
                if isinstance(command, Hello):
                    socket.send_multipart([front, msgspec.msgpack.encode(describe(launch, script.stats))])
                elif isinstance(command, Cancel):
                    script.running.pop(command.id, None)
                    script.held.discard(command.id)
                else:
                    script.running[command.id] = (command, 0)
        socket.send_multipart([front, msgspec.msgpack.encode(script.step())])


if __name__ == "__main__":
    if line := sys.stdin.readline():
        serve(msgspec.json.decode(line, type=Launch))
    os._exit(0)
