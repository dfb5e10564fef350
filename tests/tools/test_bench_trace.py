import asyncio
import json
import time

import pytest

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.outcomes import Goals, Outcome, summarize_trace
from ekiden.tools.bench.replay import Replay
from ekiden.tools.bench.trace import Arrival, read_trace
from ekiden.tools.bench.workload import Timing

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:59.7500000,374,44\n2023-11-17 00:00:01.2500000,396,0\n"
GOALS = Goals(1000, 100)


def line(timestamp=0, input_length=600, hash_ids=(7, 8), **more):
    row = {"timestamp": timestamp, "input_length": input_length, "output_length": 5, "hash_ids": hash_ids}
    return json.dumps(row | more) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **arguments):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace", **arguments)

    return read


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig") + b",,\r\n\r\n",
        AZURE.replace("\n", "\r").rstrip(),
        AZURE.encode("utf-16"),
        AZURE.replace(",", ";"),
        AZURE.replace(",", "\t"),
        AZURE.replace("00000,", "+00:00, "),
        ',generatedtokens,"timestamp",contexttokens\n0,44,10,374.0\n1,0,11.5,396\n',
    ],
)
def test_a_table_as_people_save_it(read, content):
    assert read(content) == [Arrival(0, 374, 44, ((1, 374),)), Arrival(1.5, 396, 1, ((2, 396),))]


def test_lines_are_sorted_cut_and_sped_up(read):
    text = line(5000, 1100, [7, 9, 10], note="x") + "\n" + line(1000) + "not read"
    first, second = read(text.encode("utf-8-sig"), most=2, speed=2)
    assert (first.at_sec, second.at_sec) == (0, 2)
    assert [length for _, length in second.parts] == [512, 512, 76]
    assert first.parts[0] == second.parts[0] and len({id for id, _ in first.parts + second.parts}) == 4


def test_the_size_of_a_hashed_block_is_inferred(read):
    first, second = read(line(0, 130, ["a", "b"]) + line(0, 200, ["a", "b", "c", "d"]))
    assert first.parts[:2] == second.parts[:2] and first.parts[2][0] != second.parts[2][0]
    assert [length for _, length in first.parts] == [64, 64, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no request"),
        (HEADER, "no request"),
        (b"\x1f\x8b\x08\x00\xff", "line 1: expected a JSON object, or a CSV header"),
        (line() + "\n" + line()[:20], "line 3: "),
        (line() + '{"timestamp": 1}', "line 2: .*input_length"),
        (line() + line(input_length=0), "line 2: .*input_length"),
        (line(timestamp=-1), "line 1: .*timestamp"),
        (line() + line(hash_ids=[1, 2, 3, 4]), "line 2: 4 hash_ids of 512"),
        (AZURE + "15:46.7,1,1", "line 4: '15:46.7' is neither"),
        (AZURE + "nan,1,1", "line 4: expected a time"),
        (AZURE + "1,many,1", "line 4: expected a time"),
        (AZURE + "1,2", "line 4: expected 3 columns"),
    ],
)
def test_a_bad_trace_names_its_line(read, content, message):
    with pytest.raises(EkidenError, match=message):
        read(content)


def test_a_missing_trace(tmp_path):
    with pytest.raises(EkidenError, match=r"absent: No such file"):
        read_trace(tmp_path / "absent")


def test_figures():
    good, late, slow = Outcome(1, 2, 2.25, 10, 6, 5), Outcome(2, 4, 4, 20, 1, 0), Outcome(3, 3.5, 5, 20, 4, 0)
    summary = summarize_trace([good, late, slow], {0.05: 5, 0.5: 3}, 0, GOALS)
    assert (summary.duration_s, summary.hit_rate, summary.output_tokens_per_s) == (4, 0.1, 11 / 4)
    assert (summary.ttft_p50_ms, summary.ttft_p90_ms, summary.e2e_p50_ms) == pytest.approx((1000, 1800, 2000))
    assert (summary.tpot_p50_ms, summary.tpot_p99_ms) == pytest.approx((275, 495.5))
    assert (summary.itl_p50_ms, summary.itl_p90_ms) == (50, 500)
    assert (summary.attainment, summary.goodput_per_s) == (1 / 3, 1 / 4)


def replay(trace, concurrency=None):
    """The summary, what was sent after the warm-up, and the most requests in flight."""
    sent, in_flight = [], [0]

    async def send(prompt, output_len):
        sent.append((time.perf_counter(), prompt))
        in_flight.append(in_flight[-1] + 1)
        await asyncio.sleep(0)
        in_flight.append(in_flight[-1] - 1)
        return Timing(sent[-1][0], [time.perf_counter()] * output_len, len(prompt), output_len, 100)

    return asyncio.run(Replay(trace, GOALS, 0, concurrency).run(send, 1000, 1000, 1000)), sent, max(in_flight)


def test_a_replay_keeps_the_prefixes_and_the_times(read):
    trace = read(line() + line(0, 700, [7, 8]) + line(40, 600, [7, 9]) + line(40, 996, [1, 2]))
    summary, [(start, _), (_, short), (_, longer), (late, other)], _ = replay(trace)
    assert short == longer[:600] and short[:512] == other[:512] and short[512:] != other[512:]
    assert late - start > 0.03
    assert (summary.requests, summary.too_long, summary.hit_rate) == (3, 1, 300 / 1900)


def test_a_concurrency_replaces_the_times(read):
    summary, _, most = replay(read("".join(line(10**9 * index) for index in range(7))), concurrency=3)
    assert (summary.requests, most) == (7, 3)
