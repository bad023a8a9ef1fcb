"""The FlexAttention trial of the `attention` part, for an interpreter that has PyTorch."""

from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tools.bench import attention_work as work


def flex(mask: str, mode: str, toy: bool) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not (toy and mode == "default"):
        return work.NEEDS_GPU
    device = "cuda" if on_gpu else "cpu"
    torch.manual_seed(0)
    shape = work.shape(toy)
    # Heads before length, and contiguous: the layout that FlexAttention prefers.
    *inputs, d_out = (torch.randn(x, device=device).bfloat16().transpose(1, 2).contiguous() for x in shape.arrays)
    visible_until = torch.tensor(work.visible_until(mask, toy), device=device)

    def visible(row: Any, head: Any, i: Any, j: Any) -> Any:
        return j <= i if mask == "causal" else (j <= i) & (i < visible_until[row, j])

    # Untimed, because every layer would share it.
    blocks = create_block_mask(visible, shape.rows, None, shape.length, shape.length, device=device)
    function = torch.compile(flex_attention, mode=mode, dynamic=False) if on_gpu else flex_attention
    # One compiled program serves both timings, so the forward pass returns its log-sum-exp, as ours does.
    forward = partial(function, *(x.requires_grad_(on_gpu) for x in inputs), block_mask=blocks, enable_gqa=True)

    def both() -> tuple[torch.Tensor, ...]:
        out = forward()
        return out, *torch.autograd.grad(out, inputs, d_out)

    results = both() if on_gpu else (forward(),)
    differences = [
        (actual[row] - expected).abs().max() / expected.abs().max()
        for row in shape.checked_rows
        for actual, expected in zip(
            results, _reference(*(x[row] for x in (*inputs, visible_until, d_out))), strict=False
        )
    ]
    answer = {"difference": torch.stack(differences).max().item()}
    if not on_gpu:
        seconds = work.seconds_per_call(forward, lambda _: None, on_gpu)
        return answer | {f"{mask} forward": seconds, "device": "uncompiled on a CPU"} | work.NEEDS_GPU
    for which, call in (("forward", forward), ("forward+backward", both)):
        answer[f"{mask} {which}"] = work.seconds_per_call(call, lambda _: torch.cuda.synchronize(), on_gpu)
    return answer | {"device": torch.cuda.get_device_name()}


def _reference(*one_row: torch.Tensor) -> tuple[torch.Tensor, ...]:
    *inputs, visible_until, d_out = one_row
    query, key, value = inputs = [x.detach().float().requires_grad_() for x in inputs]
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    index = torch.arange(len(visible_until), device=query.device)
    hidden = (index > index[:, None]) | (index[:, None] >= visible_until)
    out = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ value
    return out, *torch.autograd.grad(out, inputs, d_out.float())
