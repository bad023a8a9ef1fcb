"""Text that is safe to print."""

# Every escape sequence starts with a control character.
_SHOWN = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))} | {9: "\t", 10: "\n", 13: ""}


def harmless(text: str) -> str:
    return text.translate(_SHOWN)
