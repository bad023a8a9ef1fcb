"""The one reader of users' files."""

import json
from pathlib import Path
from typing import Any

from intern_jax.errors import UserError


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}: check the path") from None
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error}): repair the file") from None
