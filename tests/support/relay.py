"""A handoff between two drivers in this process, with real pages."""

from time import monotonic

from msgspec import structs

from ekiden.core.handoff import messages as handoff
from ekiden.core.messages import FetchOrder, Peer


def relay(owner, reader, submits, owner_store=None, **options):
    """Restarts both. The reader's outputs, with all their whole blocks computed by the owner."""
    for name, driver, store in (("owner", owner, owner_store), ("reader", reader, None)):
        driver.restart(identity=handoff.Identity(name, {}, b""), store=store, **options)
        driver.worker.runner.pool.fill_(255)
    ids = [reader.submit(structs.replace(submit, fetch=FetchOrder(Peer("owner", "")))) for submit in submits]
    for _ in range(20_000):
        owner.step()
        reader.step()
        for action in owner.engine.take_actions() + reader.engine.take_actions():
            match action:
                case handoff.TellOwner(_, message):
                    owner.engine.receive(b"reader", message, monotonic())
                case handoff.TellReader(_, message):
                    reader.engine.receive(b"", message, monotonic())
                case handoff.StartRead(ticket, pairs=pairs):
                    for source, target in pairs:
                        reader.worker.runner.pool[target] = owner.worker.runner.pool[source]
                    reader.engine.fetcher.on_read_ended(ticket, 0, True, monotonic())
        if owner.engine.idle and reader.engine.idle:
            break
    block = reader.worker.info.tokens_per_block
    assert reader.stats.fetched_tokens == sum((submit.prompt_len - 1) // block * block for submit in submits) > 0
    assert owner.stats.pages_held == reader.stats.pages_held == 0
    return [reader.outputs[id_] for id_ in ids]
