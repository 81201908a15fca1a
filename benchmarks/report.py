"""The results as a table and a chart."""

import itertools
from pathlib import Path
from typing import Any

Records = list[dict[str, Any]]

_COLUMNS = {
    "Tokens/s": lambda r: f"{r['tokens_per_second']:,.0f}",
    "Lead (range)": lambda r: "{:.2f}× ({:.2f} to {:.2f})".format(r["lead"], *r["lead_range"]),
    "Of limit": lambda r: f"{r['share_of_limit']:.0%}" if r["share_of_limit"] else "",
    "Compile": lambda r: f"{r['compile_seconds']:.1f} s" if r["compile_seconds"] else "",
    "Shapes": lambda r: str(r["compilations"] or ""),
    "Memory": lambda r: "" if r["temp_bytes"] is None else f"{r['temp_bytes'] / 2**20:,.0f} MiB",
}
HEADER = f"| Case | Side | {' | '.join(_COLUMNS)} |\n| --- | --- |{' ---: |' * len(_COLUMNS)}"


def table(results: dict[str, Any]) -> str:
    rate = f"{results['limit']} at {results['limit_gflops']:,.0f} GFLOPS"
    lines = [f"{results['hardware']}. {rate}{' in TF32' * results['tf32']}."]
    lines += ["These are toy sizes, so the figures mean nothing."] * results["toy_sizes"]
    lines += [f"{name} was left out. {why}" for name, why in results["left_out"].items()]
    cases = itertools.groupby(results["records"], lambda record: record["case"])
    return "\n".join([*lines, "", HEADER, *(table_rows(list(case)) for _, case in cases), ""])


def table_rows(records: Records) -> str:
    """One case as rows of a Markdown table. A lead is the first side's speed over this one's."""
    rows = [["", r["side"], *(cell(r) for cell in _COLUMNS.values())] for r in records]
    rows[0][0], rows[0][3] = records[0]["case"], ""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(records: Records, hardware: str, path: Path) -> None:
    """A panel of bars for each IMDB case, or for every case if there is none."""
    from matplotlib.figure import Figure

    shown = [r for r in records if r["case"].startswith("IMDB")] or records
    cases = [list(group) for _, group in itertools.groupby(shown, lambda r: r["case"])]
    columns = min(2, len(cases))
    rows = -(-len(cases) // columns)
    figure = Figure(
        figsize=(5.5 * columns, 0.6 + rows * (0.6 + 0.3 * max(map(len, cases)))),
        layout="constrained",
    )
    for i, case in enumerate(cases):
        axes = figure.add_subplot(rows, columns, i + 1)
        speeds = [r["tokens_per_second"] for r in case]
        colours = ["#1f6feb" if r is case[0] or "seqkit" in r["side"] else "#9aa4b2" for r in case]
        bars = axes.barh([r["side"] for r in case], speeds, color=colours)
        axes.bar_label(bars, [f"{speed / 1000:,.1f}k" for speed in speeds], padding=3)
        axes.set_title(case[0]["case"], loc="left", fontweight="bold")
        axes.set(xlim=(0, 1.18 * max(speeds)), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.suptitle(f"Real tokens a second, higher is better\n{hardware}", fontsize=10)
    figure.savefig(path, dpi=130)
