import json
import random
from xml.etree import ElementTree

import msgspec
import pytest
from typer.testing import CliRunner

from ekiden.cli import app
from ekiden.core.cluster_config import FleetOptions
from ekiden.core.config import parse_options
from ekiden.core.errors import EkidenError
from ekiden.tools.bench.outcomes import Goals
from ekiden.tools.bench.report import Setup, summarize
from ekiden.tools.bench.trace import Arrival
from ekiden.tools.bench.workload import Timing, Workload
from ekiden.tools.simulate.costs import Rates
from ekiden.tools.simulate.fit import as_trace, fit, read_reports
from ekiden.tools.simulate.fleet import Fleet
from ekiden.tools.simulate.machine import h100
from ekiden.tools.simulate.plot import draw
from ekiden.tools.simulate.report import Size, result_of
from ekiden.tools.simulate.sizing import least_split, least_together, size_fleet

GOALS = Goals(2000, 50)
NO_DRAFTS = {"speculative_config": {"max_draft_len": 0}}


def machine(**options):
    return h100(parse_options({"kv_cache_config": {"max_tokens": 2**15}} | NO_DRAFTS | options))


def conversations(count=40, gap_sec=0.05, longest_output=300):
    """Each request has one of five prefixes of 1,024 tokens."""
    rng, trace = random.Random(0), []
    for index in range(count):
        parts = (rng.randrange(1, 6), 1024), (10 + index, own := rng.randrange(1, 1000))
        trace.append(Arrival(index * gap_sec, 1024 + own, rng.randrange(1, longest_output), parts))
    return trace


def serve(machine, trace, concurrency=None, skips=True, **layout):
    fleet = Fleet(machine, FleetOptions(**layout), skips)
    assert fleet.serve(trace, concurrency)
    return fleet


def test_one_request_takes_what_the_rates_say():
    one_key_a_second = Rates(1e30, 1e30, 2 * 32 * 8 * 128 * 2, 1e30, 1e30)
    [outcome] = serve(machine()._replace(rates=one_key_a_second), [Arrival(5, 10, 200, ((1, 10),))]).outcomes
    assert outcome[:3] == pytest.approx((5, 15, 5 + sum(range(10, 210))))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"workers": 2}, {"prefill": 1, "decode": 2}])
@pytest.mark.parametrize("options", [{}, {"disable_overlap_scheduler": True}, {"max_num_tokens": 300}])
def test_skipping_steps_changes_no_time(layout, options):
    skipped, stepped = (serve(machine(**options), conversations(), skips=skips, **layout) for skips in (True, False))
    assert skipped.outcomes == [pytest.approx(one) for one in stepped.outcomes]
    assert skipped.gaps_sec.total() == stepped.gaps_sec.total() == sum(one.output_len - 1 for one in stepped.outcomes)
    assert len(skipped.gaps_sec) < len(stepped.gaps_sec) / 2


@pytest.mark.slow
@pytest.mark.parametrize("cache", [{}, {"max_attention_window": [512, 8192]}])
def test_skipping_in_a_full_pool(cache):
    small = machine(kv_cache_config={"max_tokens": 4096, **cache}, max_seq_len=8192)
    trace = conversations(12, longest_output=1500)
    skipped, stepped = (result_of(serve(small, trace, skips=skips), GOALS).report for skips in (True, False))
    assert skipped.workers[0].preemptions > 0
    assert (skipped.duration_s, skipped.e2e_p50_ms) == pytest.approx((stepped.duration_s, stepped.e2e_p50_ms), rel=0.02)


@pytest.mark.slow
def test_a_prefix_is_computed_once_and_a_run_repeats():
    trace = conversations(8, gap_sec=1)
    first, second = (result_of(serve(machine(), trace, workers=3), GOALS) for _ in range(2))
    repeats = len(trace) - len({one.parts[0] for one in trace})
    assert first == second and first.report.hit_rate == 1024 * repeats / sum(one.input_len for one in trace)


def test_a_decode_worker_fetches_and_pays_for_a_slow_link():
    trace = [Arrival(0, 1025, 2, ((1, 1025),))]
    fast, slow = (serve(machine()._replace(transfer_gb_per_s=rate), trace, prefill=1, decode=1) for rate in (1e9, 0.5))
    prefill, decode = result_of(slow, GOALS).report.workers
    assert (prefill.computed_tokens, decode.fetched_tokens, decode.computed_tokens) == (1024, 1024, 1)
    assert slow.outcomes[0].first_sec - fast.outcomes[0].first_sec == pytest.approx(1024 * 2**17 / 0.5e9)


def test_a_transfer_that_times_out_is_a_miss():
    impatient = machine(cache_transceiver_config={"kv_transfer_timeout_ms": 500})._replace(transfer_gb_per_s=0.001)
    fleet = serve(impatient, [Arrival(0, 1025, 2, ((1, 1025),))], prefill=1, decode=1)
    assert [one.computed_tokens for one in result_of(fleet, GOALS).report.workers] == [1024, 1025]
    assert 500 < fleet.outcomes[0].ttft_ms < 1000


def test_requests_that_fit_no_worker_are_counted():
    huge = Arrival(0, 2**31, 1, ((1, 2**31),))
    assert serve(machine(), [huge, *conversations(1)]).summarize(GOALS).too_long == 1
    with pytest.raises(EkidenError, match="no request of the trace fits"):
        serve(machine(), [huge])


@pytest.mark.parametrize("most", [1, 2, 7, 8, 64])
def test_the_search_finds_the_least(most):
    assert least_together(lambda size: size.workers >= 7, most) == (Size(7) if most >= 7 else None)
    decoders_needed = {2: 9, 3: 6, 4: 4}
    found = least_split(lambda size: size.prefill > 1 and size.decode >= decoders_needed.get(size.prefill, 4), most)
    assert found == (Size(None, 4, 4) if most >= 8 else None)


@pytest.mark.slow
def test_disaggregation_pays_only_if_streams_must_be_steady():
    trace = [Arrival(index / 8, 4000, 100, ((1 + index, 4000),)) for index in range(40)]
    loose, steady, hopeless = (
        size_fleet(machine().coarsened(), FleetOptions(), trace, goals, 0.9, 8).report
        for goals in (Goals(5000, 500), Goals(5000, 6.5), Goals(1, 1))
    )
    assert loose.size == loose.sizing.together == Size(1) and not loose.sizing.worth_disaggregating
    assert steady.size == steady.sizing.disaggregated and steady.sizing.worth_disaggregating
    assert min(loose.attainment, steady.attainment) >= 0.9
    assert (hopeless.size, hopeless.sizing.together, hopeless.sizing.disaggregated) == (Size(8), None, None)


def bench(truth, workload, **changes):
    """What `ekiden bench` would report of that machine."""
    outcomes = serve(truth, list(as_trace(workload)), workload.concurrency).outcomes
    timings = [Timing(one.sent_sec, [one.first_sec, one.last_sec], 0, 0, 0) for one in outcomes]
    setup = {"spec": truth.spec, "options": truth.options, "pages": truth.limits().pages, "workers": 1}
    return summarize(workload, 0, timings, None, Setup(device="cuda:0", device_name="A100", **setup | changes))


@pytest.mark.slow
def test_a_fit_predicts_another_load(tmp_path):
    truth = machine()._replace(rates=Rates(1.5e12, 200e12, 1e12, 80e12, 100e3))
    workloads = [
        Workload(64, 32, 2, 1),
        Workload(16000, 8, 2, 1),
        Workload(128, 32, 128, 128),
        Workload(2000, 64, 24, 12),
    ]
    (tmp_path / "fit").write_bytes(b"\n".join(msgspec.json.encode(bench(truth, one)) for one in workloads))
    fitted = fit(read_reports([tmp_path / "fit"]))
    assert fitted.limits() == truth.limits() and fitted.rates[:4] == pytest.approx(truth.rates[:4], rel=0.1)
    real, predicted = (serve(one, conversations(), 8, workers=2).summarize(GOALS) for one in (truth, fitted))
    assert predicted.duration_s == pytest.approx(real.duration_s, rel=0.02)
    narrower = fitted.with_options({"kv_cache_config": {"dtype": "fp8", "max_tokens": None}})
    assert narrower.pool_tokens == 2 * fitted.pool_tokens


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workers": 2}, "of 2 workers"),
        ({"options": parse_options({"speculative_config": {"max_draft_len": 3}})}, "speculation"),
        ({"options": machine(max_batch_size=4).options}, "differ"),
    ],
)
def test_reports_that_cannot_be_fitted(tmp_path, changes, message):
    reports = [bench(machine(), Workload(8, 2, 1, 1), **one) for one in ({}, changes)]
    (tmp_path / "fit").write_bytes(b"\n".join(map(msgspec.json.encode, reports)))
    with pytest.raises(EkidenError, match=f"line 2: .*{message}"):
        read_reports([tmp_path / "fit"])


def test_a_name_stays_text_in_the_plot():
    named = machine()._replace(description="<script>&\x00")
    picture = ElementTree.fromstring(draw(result_of(serve(named, [Arrival(0, 1, 1, ((1, 1),))]), GOALS)))
    assert "<script>&;" in "".join(picture.itertext())


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,100,5\n1,100,5\n2,100,5\n")
    return lambda flags: CliRunner().invoke(app, ["simulate", "--trace", "t.csv", *flags.split()])


@pytest.mark.slow
def test_the_command(simulate, tmp_path):
    report = json.loads(simulate("--workers 3 --router round_robin --json --plot p.svg --ttft-goal-ms 1").stdout)
    assert [one["computed_tokens"] for one in report["workers"]] == [100] * 3
    assert (report["hit_rate"], report["attainment"]) == (0, 0) and report["ttft_p90_ms"] > 1
    assert "3 workers" in (tmp_path / "p.svg").read_text()
    assert "1 prefill and 2 decode" in simulate("--prefill 1 --decode 2").stdout
    assert "no: it takes 1 prefill and 1 decode" in simulate("--size").stdout


@pytest.mark.slow
def test_a_flag_for_one_key_of_a_section_keeps_the_reports_other_keys(simulate, tmp_path):
    measured = machine(kv_cache_config={"max_tokens": 4096, "tokens_per_block": 16})
    (tmp_path / "fit").write_bytes(msgspec.json.encode(bench(measured, Workload(8, 2, 1, 1))))
    report = json.loads(simulate("--fit fit --json --kv_cache_dtype fp8").stdout)
    assert report["pool_tokens"] == 4096


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--speed 0", "--speed"),
        ("--tpot-goal-ms nan", "goals"),
        ("--size --attainment 90", "a share"),
        ("--size --concurrency 4", "own times"),
        ("--plot p.png", r"\.svg"),
        ("--fit t.csv", "t.csv.*line 1"),
        ("--device cpu", "--fit"),
        ("--tp_size 2", "--fit"),
        ("--pp_size 2", "not simulated"),
        ("--set kv_cache_config.host_cache_size=1", "not simulated"),
    ],
)
def test_bad_flags(simulate, flags, message):
    with pytest.raises(EkidenError, match=message):
        raise simulate(flags).exception
