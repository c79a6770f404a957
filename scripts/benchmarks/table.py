"""Rows as a Markdown table with ratios and targets, and as a chart."""

OURS = "dcheckpoint"
_ALSO_OURS = ("Saver", "overlap")

# By place, workload and task: whom to compare with, and the least ratio of their time to ours.
TARGETS = {
    ("disk", "dense", "save"): ("limit", 0.9),
    ("disk", "dense", "load"): ("DCP", 2),
    ("disk", "dense", "reshard"): ("DCP", 2),
    ("disk", "dense", "stall"): ("limit", 0.8),
    ("disk", "dense", "time lost"): ("DCP", 2),
    ("disk", "many", "save"): ("DCP", 8),
    ("disk", "many", "load"): ("DCP", 12),
    ("disk", "many", "reshard"): ("DCP", 12),
    ("disk", "many", "stall"): ("DCP", 10),
    ("disk", "many", "time lost"): ("DCP", 10),
} | {
    (place, "dense", task): ("DCP", ratio)
    for place in ("MinIO", "MinIO, 30 ms")
    for task, ratio in (("save", 2), ("load", 2), ("reshard", 3))
}


def best_dcp(values):
    return min((value for name, value in values.items() if name.startswith("DCP")), default=None)


def _number(value, unit):
    return "" if value is None else f"{value:.3g}" if unit == "s" and value < 1000 else f"{value:,.0f}"


def _cells(row):
    values, unit = row["values"], row["unit"]
    ours, dcp = values.get(OURS), best_dcp(values)
    others = {n: v for n, v in values.items() if n not in (OURS, "limit", *_ALSO_OURS) and not n.startswith("DCP")}
    fastest = min(others, key=others.get, default=None)
    versus, least = row.get("target") or TARGETS.get((row["place"], row["workload"], row["task"]), (None, 0))
    theirs = dcp if versus == "DCP" else values.get(versus)
    verdict = ""
    if ours and theirs and (row["ranks"] == 2 or "target" in row):
        ratio = theirs / ours
        text = f"{ratio:.0%} of limit (≥{least:.0%})" if versus == "limit" else f"{ratio:.1f}x {versus} (≥{least})"
        verdict = text if ratio >= least else f"**missed:** {text}"
    return [
        row["workload"] + (f", {row['ranks']:,} ranks" if row["ranks"] > 2 else ""),
        row["task"] + ("" if unit == "s" else f" ({unit})"),
        _number(ours, unit),
        ", ".join(f"{name} {_number(values[name], unit)}" for name in _ALSO_OURS if name in values),
        _number(dcp, unit),
        f"{dcp / ours:.1f}x" if dcp and ours and unit == "s" else "",
        f"{fastest} {_number(others[fastest], unit)}" if fastest else "",
        _number(values.get("limit"), unit),
        verdict,
    ]


def markdown(rows):
    """One table for each place, less the columns that are empty in it."""
    head = ["Workload", "Task", OURS, "Also", "DCP", "Ratio", "Fastest other", "Limit", "Target"]
    parts = []
    for place in dict.fromkeys(row["place"] for row in rows):
        body = [_cells(row) for row in rows if row["place"] == place]
        kept = [index for index in range(len(head)) if any(cells[index] for cells in body)]
        lines = [[cells[index] for index in kept] for cells in (head, ["---"] * len(head), *body)]
        parts.append(f"### {place}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(parts)


def draw(rows, path):
    """Our time as a part of DCP's, for each row that has a target."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    rows = [r for r in rows if (r["place"], r["workload"], r["task"]) in TARGETS and r["ranks"] == 2]
    ours, theirs = [r["values"][OURS] for r in rows], [best_dcp(r["values"]) for r in rows]
    labels = [f"{r['workload']} {r['task']} ({r['place']})" for r in rows]
    figure, axes = pyplot.subplots(figsize=(8, 0.33 * len(rows) + 0.9), layout="constrained")
    axes.barh(labels, [1] * len(rows), color="#d5d8dc", label="DCP, the faster of default and tuned")
    axes.barh(labels, [a / b for a, b in zip(ours, theirs, strict=True)], color="#1f6fb2", label=OURS)
    for line, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        axes.text(max(1, a / b) + 0.02, line, f"{a:.2f} s against {b:.2f} s: {b / a:.1f}x", va="center", fontsize=9)
    axes.set(xlim=(0, 1.55), xticks=[], ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, title="Time taken (shorter is better)")
    figure.savefig(path, dpi=110)
