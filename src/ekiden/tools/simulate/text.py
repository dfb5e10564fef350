"""A report in words."""

from ekiden.tools.bench.outcomes import describe_summary
from ekiden.tools.simulate.report import Report, Sizing

ROLE_NAMES = {"both": "", "context": "prefill", "generation": "decode"}


def describe(report: Report) -> dict[str, str]:
    busy = {role: [one.busy for one in report.workers if one.role == role] for role in ROLE_NAMES}
    shares = [
        f"{sum(busy[role]) / len(busy[role]):.0%} {name}".strip() for role, name in ROLE_NAMES.items() if busy[role]
    ]
    preemptions = sum(one.preemptions for one in report.workers)
    return {
        "Worker": f"{report.machine}; {report.pool_tokens:,} tokens of KV",
        **(_describe_sizing(report.sizing) if report.sizing else {}),
        "Fleet": f"{report.size}; busy {', '.join(shares)}; {preemptions:,} preemptions",
        **describe_summary(report),
    }


def _describe_sizing(sizing: Sizing) -> dict[str, str]:
    together, split, needed = sizing.together, sizing.disaggregated, f"{100 * sizing.attainment:g}% of requests"
    if not (together or split):
        return {"Answer": f"no fleet of up to {sizing.most} workers meets the goals for {needed}"}
    if sizing.worth_disaggregating:
        otherwise = f"it takes {together}" if together else f"{sizing.most} workers are too few"
        return {"Answer": f"{split} meet the goals for {needed}", "Disaggregate?": f"yes: without, {otherwise}"}
    otherwise = f"it takes {split}" if split else "no split that was tried meets the goals"
    return {
        "Answer": f"{together}, not disaggregated, for {needed} to meet the goals",
        "Disaggregate?": f"no: {otherwise}",
    }
