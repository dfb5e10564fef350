"""Where the KV cache lives, and how its pages travel between workers.

An `Exporter` lets peers read a worker's arena, and a `Copier` pulls their pages into it. Only a page's owner ever
writes to it. Both just move bytes: which pages may be read, and whether the copy counts, is up to `core.handoff`.
"""
