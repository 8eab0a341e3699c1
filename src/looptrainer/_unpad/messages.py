"""What `unpad=True` tells the user, once each."""

from __future__ import annotations

from looptrainer._utils.logging import OnceLogger


class Messages:
    """The wording of all of them.

    Attributes:
        why_not_flat: The latest reason why rows could not be laid out as a prefix tree.
        why_padded: The latest reason why no padding was skipped.
        regroups: Prefixes are shared over the whole window.
        skips_logits: The model's own loss is computed from the labelled positions only.
    """

    def __init__(self, log_once: OnceLogger) -> None:
        self._log_once, self._has_told = log_once, set[bool]()
        self.why_not_flat = self.why_padded = ""
        self.regroups = self.skips_logits = False

    @property
    def _logits(self) -> str:
        return ", and computes logits only where there is a label" if self.skips_logits else ""

    def saves(self, flat: bool, tokens: int, padded: int, unit: str) -> None:
        if flat in self._has_told:
            return
        self._has_told.add(flat)
        saving = f"In the first {unit} that leaves {tokens:,} of {padded:,} tokens ({tokens / padded:.0%})."
        if flat:
            self._log_once.info(f"unpad=True lays rows end to end with each shared prefix once{self._logits}. {saving}")
        else:
            self._log_once.warn(
                f"unpad=True sorts and trims rows{self._logits}. {saving} "
                f"It can't lay them end to end or share their prefixes, as {self.why_not_flat}."
            )

    def has_nothing_to_skip(self) -> None:
        self._log_once.info(
            f"unpad=True runs batches with almost no padding or prefix to skip as they are{self._logits}."
        )

    def leaves_padding(self, reason: str) -> None:
        self.why_padded = reason
        still = " It still computes logits only where there is a label." if self.skips_logits else ""
        self._log_once.warn(f"unpad=True leaves the padding in, as {reason}.{still}")

    def is_plain(self, reason: str) -> None:
        self.why_padded = reason
        self._log_once.warn(f"unpad=True takes the plain path, as {reason}.")

    def is_slower(self, slowdown: float, most_tokens: float) -> None:
        self.leaves_padding(
            f"skipping it took {slowdown:.1f} times as long on this device. It is only skipped where that leaves "
            f"under {most_tokens:.0%} of the tokens"
        )
