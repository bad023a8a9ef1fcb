"""Text of a bounded size."""


class Clipped:
    """Keeps the start and the end of what is added: a traceback or a total comes last."""

    def __init__(self, limit: int) -> None:
        self._limit, self._kept, self._dropped = limit, "", 0

    def add(self, text: str) -> None:
        self._kept += text
        if (excess := len(self._kept) - self._limit) > 0:
            half = self._limit // 2
            self._kept = self._kept[:half] + self._kept[half + excess :]
            self._dropped += excess

    def __str__(self) -> str:
        half = self._limit // 2
        gap = f"\n[{self._dropped:,} characters left out]\n" if self._dropped else ""
        return self._kept[:half] + gap + self._kept[half:]


def clipped(text: str, limit: int) -> str:
    kept = Clipped(limit)
    kept.add(text)
    return str(kept)
