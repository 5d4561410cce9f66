"""Where progress and logs go. What is printed is text, never markup."""

from rich.console import Console

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)
stdout = Console(markup=False, highlight=False, emoji=False)
