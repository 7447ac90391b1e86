"""Formats the results of a run as a Markdown table."""

COLUMNS = ("passed", "faults", "calls", "bytes", "seconds", "tool_seconds", "images", "image_bytes", "tool_list_bytes")


def format_row(*cells):
    texts = [f"{cell:.1f}" if isinstance(cell, float) else " ".join(str(cell).split()) for cell in cells]
    return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |\n"


def describe_faults(result):
    notes = [*result["failed_checks"], *(f"damage: {entry}" for entry in result["damage"])]
    if result["false_claim"]:
        notes.append("false claim of success")
    if result["exceeded_budget"]:
        notes.append(f"budget of {result['exceeded_budget']} exceeded")
    return "; ".join(note[:120] for note in notes)


def format_table(results):
    """Return a row for each result and a row of totals. An unscored task has "-" for `passed` and `faults`."""
    table = format_row("task", "seed", *COLUMNS, "notes") + format_row(*["---"] * (len(COLUMNS) + 3))
    for result in results:
        cells = [{True: "yes", False: "no", None: "-"}[result["passed"]]]
        cells += ["-" if result[column] is None else result[column] for column in COLUMNS[1:]]
        table += format_row(result["task"], result["seed"], *cells, describe_faults(result))
    pass_count, *totals = (sum(result[column] or 0 for result in results) for column in COLUMNS)
    scored_count = sum(result["passed"] is not None for result in results)
    return table + format_row("total", "", f"{pass_count}/{scored_count}", *totals, "")
