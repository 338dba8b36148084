def as_cell(value: object) -> object:
    """Keep a spreadsheet from running a cell as a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )
