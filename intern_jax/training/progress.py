"""Where a run stands, apart from its arrays. Each checkpoint records it."""

import math
import statistics
from dataclasses import dataclass, field

from intern_jax.training.row_plan import Skipped

_RECENT_STEPS = 50


@dataclass
class Progress:
    step: int = 0  # steps done
    tokens: int = 0
    skipped: dict[str, Skipped] = field(default_factory=dict)  # by phase
    rollbacks: int = 0
    recent_losses: list[float] = field(default_factory=list)  # of this phase's last good steps
    bad_steps: int = 0  # in a row, up to now

    def observe(self, loss: float, finite: bool, threshold: float) -> None:
        """A step is bad if it is not finite or its loss is a spike. Bad steps do not raise the bar."""
        self.step += 1
        usual = statistics.median(self.recent_losses) if self.recent_losses else math.inf
        # Near zero, ordinary noise is a large share of the loss.
        if not finite or loss > usual + threshold * max(abs(usual), 1):
            self.bad_steps += 1
        else:
            self.bad_steps, self.recent_losses = 0, [*self.recent_losses, loss][-_RECENT_STEPS:]
