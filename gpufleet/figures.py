"""Writing a report's figures, in which neither an unknown nor a small amount may look like 0."""


def figure(value: float | None, unit: str = "") -> str:
    if value is None:
        return "unknown"
    text = "<0.001" if 0 < value < 0.001 else f"{value:,.{3 if 0 < value < 0.1 else 2}f}"
    return f"{text} {unit}".strip()
