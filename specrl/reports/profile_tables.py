"""A profile in the terminal."""

from rich.console import Console
from rich.table import Table

from specrl.reports.profile import Profile


def _table(title: str, headers: list[str], rows: list[list[str]]) -> Table:
    table = Table(title=f"\n{title}", title_justify="left", box=None, pad_edge=False, min_width=len(title))
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _step_times(profile: Profile) -> Table:
    rows = [
        [
            f"knee: {tokens}" if tokens == profile.knee_tokens else str(tokens),
            f"{ms:.1f}",
            f"{profile.draft_ms[tokens]:.1f}" if tokens in profile.draft_ms else "",
            f"{profile.target_gflops[tokens] / profile.peak_gflops:.0%}" if profile.peak_gflops else "",
        ]
        for tokens, ms in profile.target_ms.items()
        if tokens.bit_count() == 1 or tokens == profile.knee_tokens
    ]
    return _table("Step time", ["tokens", "target ms", "draft ms", "of peak compute"], rows)


def _depths(profile: Profile, width: int) -> list[Table]:
    """One table, or two where the batch sizes would not fit beside the work."""
    work_headers = ["tokens\na step", "GFLOPs\na token", "wasted"]
    work = [
        [f"{row.tokens_per_step:.2f}", f"{row.flops_per_token / 1e9:.3g}", f"{row.wasted_share:.0%}"]
        for row in profile.depths
    ]
    speedups = [[f"{speedup:.2f}" for speedup in row.speedup.values()] for row in profile.depths]

    def by_depth(title: str, headers: list[str], rows: list[list[str]]) -> Table:
        numbered = [[str(depth.depth), *row] for depth, row in zip(profile.depths, rows, strict=True)]
        return _table(f"{title} ({profile.drafter} drafts)", ["depth", *headers], numbered)

    labels = profile.batch_labels
    if 30 + 7 * len(labels) <= width:
        headers = [*work_headers, *(f"batch\n{label}" for label in labels)]
        rows = [left + right for left, right in zip(work, speedups, strict=True)]
        return [by_depth("Work, and speed-up over plain decoding", headers, rows)]
    return [
        by_depth("Work", work_headers, work),
        by_depth("Speed-up over plain decoding, by batch size", labels, speedups),
    ]


def _budgets(profile: Profile) -> Table:
    rows = [
        [
            str(row.budget),
            profile.label_of(row.sequences),
            str(row.depth),
            f"{row.tokens_per_second:.1f}",
            f"{row.per_sequence:.1f}",
        ]
        for row in profile.budgets
    ]
    headers = ["tokens", "sequences", "depth", "tokens/s in all", "tokens/s each"]
    return _table("Breadth against depth", headers, rows)


def print_profile(profile: Profile) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{profile.about['target']} with {profile.about['draft']}")
    bandwidth = f"{profile.bandwidth_gb_per_second:.1f} GB/s, " if profile.bandwidth_gb_per_second else ""
    console.print(f"{profile.about['hardware']}: {bandwidth}{profile.peak_gflops:.0f} GFLOP/s")
    for table in (_step_times(profile), *_depths(profile, console.width), _budgets(profile)):
        console.print(table)
    if profile.assumptions:
        console.print("\nAssumed:", *(f"- {line}" for line in profile.assumptions), sep="\n", soft_wrap=True)
    console.print(f"\n{profile.verdict}", soft_wrap=profile.simulated)
