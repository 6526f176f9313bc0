"""Print Markdown tables one row at a time, so that a long benchmark shows its progress."""


def format_row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_row(*cells: object) -> None:
    print(format_row(*cells), flush=True)


def print_header(*column_names: str, title: str | None = None) -> None:
    """Print the first two lines of a table, after a paragraph with `title` if there is one."""
    if title is not None:
        print(f"\n{title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))
