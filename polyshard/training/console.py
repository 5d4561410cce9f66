"""Where progress and logs go. What is printed is text, never markup."""

import logging

from rich.console import Console

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)
stdout = Console(markup=False, highlight=False, emoji=False)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(record.getMessage(), soft_wrap=True)


def show_logs() -> None:
    logger = logging.getLogger("polyshard")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
