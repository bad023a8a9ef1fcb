"""The Hopper kernels go through ptxas for an H100 that need not be there, and its report is read."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from intern_jax.kernels.hopper.backward import backward
from intern_jax.kernels.hopper.forward import forward
from intern_jax.kernels.hopper.tiles import BACKWARD_CANDIDATES, FORWARD_CANDIDATES
from tests.kernels.attention_cases import virtual_gpus

TILES = list(zip(FORWARD_CANDIDATES, BACKWARD_CANDIDATES, strict=True))


@pytest.fixture
def compile_cleanly(capfd, monkeypatch):
    """Mosaic compiles a kernel once a process, so each test must ask for a shape of its own."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    mesh = Mesh(np.array(virtual_gpus(2)), ("data",))

    def run(batch, queries, keys, heads, kv_heads, size, tiles=TILES[0]):
        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
        def both_passes(query, key, value, until, offsets, d_out):
            arguments = (query, key, value, until, *offsets[0, :2])
            out, lse = forward(*arguments, tiles=tiles[0])
            return out, backward(*arguments, out, lse, d_out, tiles=tiles[1])

        def shape(*rest, dtype=jnp.bfloat16):
            return jax.ShapeDtypeStruct((2 * batch, *rest), dtype, sharding=NamedSharding(mesh, P("data")))

        query, key = shape(queries, heads, size), shape(keys, kv_heads, size)
        until, offsets = shape(keys, dtype=jnp.int32), shape(2, dtype=jnp.int32)
        compiled = both_passes.lower(query, key, key, until, offsets, query).compile()
        report = "".join(capfd.readouterr())
        assert re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report) == [("0", "0")] * 3, report
        # With fewer registers at launch, the consumers would wait for ever for the ones that they ask for.
        assert report.count("Used 168 registers") == 3, report
        assert not re.search("warning|serializ|ignored|Performance Loss", report), report
        return compiled

    return run


def test_compiles_without_spills_or_copies(compile_cleanly):
    compiled = compile_cleanly(batch=3, queries=4096, keys=4096, heads=16, kv_heads=8, size=128)
    query_bytes = 3 * 4096 * 16 * 128 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < query_bytes / 10


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 6])
def test_every_group_compiles(group, size, compile_cleanly):
    compile_cleanly(batch=2, queries=3001, keys=1500, heads=8 * group, kv_heads=8, size=size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("candidate", range(1, len(TILES)))
def test_every_candidate_compiles(candidate, size, compile_cleanly):
    compile_cleanly(4 + candidate, queries=4096, keys=4096, heads=16, kv_heads=8, size=size, tiles=TILES[candidate])


@pytest.mark.slow
def test_one_token_compiles(compile_cleanly):
    compile_cleanly(batch=1, queries=1, keys=1, heads=1, kv_heads=1, size=128)


@pytest.mark.slow
def test_a_million_tokens_need_little_memory_beyond_their_arrays(compile_cleanly):
    compiled = compile_cleanly(batch=1, queries=2**20, keys=2**20, heads=32, kv_heads=8, size=128)
    query_bytes = 2**20 * 32 * 128 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < query_bytes / 10
