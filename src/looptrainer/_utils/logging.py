"""Messages to the user that are said once per run."""

import logging

logger = logging.getLogger("looptrainer")


class OnceLogger:
    """Logs each distinct message once, on the main process only."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._said: set[str] = set()

    def info(self, message: str) -> None:
        self._log(message, logging.INFO)

    def _log(self, message: str, level: int) -> None:
        if self._enabled and message not in self._said:
            self._said.add(message)
            logger.log(level, message)

    def warn(self, message: str) -> None:
        self._log(message, logging.WARNING)

    def corrected(self, fault: str) -> None:
        """Say that this run departs from Trainer, because Trainer's gradient would be wrong."""
        self.warn(f"LoopTrainer corrected the gradient, so the weights can differ from Trainer's: {fault}.")
