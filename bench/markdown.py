"""Formats numbers and Markdown tables, for the manual and for the GPU benchmark."""

MISSING = "-"


def format_number(value: float | None, scale: float = 1) -> str:
    """Returns scale * value with 3 significant digits, or with all of its integer digits."""
    if value is None:
        return MISSING
    rounded = float(f"{scale * value:.3g}")
    if abs(rounded) >= 100 or rounded == 0:
        return f"{scale * value:,.0f}"
    return f"{rounded:#.3g}" if abs(rounded) >= 1e-3 else f"{rounded:.1e}"


def format_table(rows: list[dict[str, str]]) -> str:
    """Each row maps headings to cells. A column appears if any row has it."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(name, MISSING) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
