"""Making values safe to export as CSV."""


def as_cell(value: object) -> object:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
