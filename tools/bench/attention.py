"""Our attention beside cuDNN's and FlexAttention, on plain causal rows and on rows of packed documents."""

from collections.abc import Iterator

from tools.bench.attention_work import in_time, row
from tools.bench.harness import Result

_OURS = {"function": "tools.bench.attention_jax:ours"}
_CUDNN = {"function": "tools.bench.attention_jax:cudnn"}
_FLEX = {"function": "tools.bench.attention_torch:flex", "peer": True}
# The slowest to compile come last, and get the time that the others leave.
_TRIALS = [
    ("intern_jax, Pallas", _OURS | {"mask": "causal", "backend": "pallas"}),
    ("cuDNN, causal", _CUDNN | {"mask": "causal", "mode": "causal"}),
    ("intern_jax, Pallas", _OURS | {"mask": "packed", "backend": "pallas"}),
    ("cuDNN, with a mask", _CUDNN | {"mask": "packed", "mode": "mask"}),
    ("cuDNN, native packing", _CUDNN | {"mask": "packed", "mode": "native"}),
    ("intern_jax, cuDNN", _OURS | {"mask": "packed", "backend": "cudnn"}),
    ("intern_jax, XLA", _OURS | {"mask": "packed", "backend": "xla"}),
    ("FlexAttention", _FLEX | {"mask": "packed", "mode": "default"}),
    ("FlexAttention", _FLEX | {"mask": "causal", "mode": "default"}),
    ("FlexAttention, autotuned", _FLEX | {"mask": "packed", "mode": "max-autotune-no-cudagraphs"}),
    ("FlexAttention, autotuned", _FLEX | {"mask": "causal", "mode": "max-autotune-no-cudagraphs"}),
]


def run(toy: bool) -> Iterator[Result]:
    for (system, trial), answer in zip(_TRIALS, in_time([trial for _, trial in _TRIALS], toy), strict=True):
        for which in ("forward", "forward+backward"):
            yield row(system, trial["mask"], which, answer, toy)
