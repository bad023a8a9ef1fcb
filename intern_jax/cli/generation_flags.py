"""The flags that load a model and set its sampling, for the commands that generate."""

import argparse
import functools
from typing import TYPE_CHECKING

from intern_jax.cli.devices import add_device_arguments, choose_devices
from intern_jax.errors import UserError

if TYPE_CHECKING:
    from intern_jax.generation.sampling import Sampling
    from intern_jax.model.internlm2 import InternLM2
    from intern_jax.text.tokenizer import Tokenizer

_SAMPLING = {
    "max_new_tokens": (int, "the longest reply (default: 1024)"),
    "temperature": (float, "0 is greedy (default: 0.8)"),
    "top_p": (float, "keep the likeliest tokens that make up this share; 1 keeps all (default: 0.8)"),
    "top_k": (int, "keep this many of the likeliest tokens (default: all)"),
    "seed": (int, "default: 0"),
}


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a work directory, a Hugging Face folder or a hub name")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float32"), help="default: bfloat16 on GPUs that have it, otherwise float32"
    )
    parser.add_argument("--tensor", type=int, default=1, help="devices that share each copy of the model (default: 1)")
    add_device_arguments(parser)
    for name, (kind, description) in _SAMPLING.items():
        parser.add_argument(f"--{name}", type=kind, help=description)
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end a reply here; may be repeated")


@functools.cache
def tokenizer_for(model: str) -> "Tokenizer":
    from intern_jax.checkpoints.loading import open_model, tokenizer_of

    tokenizer = tokenizer_of(model, open_model(model).config)
    if tokenizer is None:
        raise UserError(f"{model} has no tokenizer: put its tokenizer.model or tokenizer.json in the folder")
    return tokenizer


def load(arguments: argparse.Namespace) -> "tuple[InternLM2, Tokenizer]":
    """The model can only generate: it holds its layers once, in the layout for that."""
    import jax

    from intern_jax.checkpoints.loading import load_model
    from intern_jax.generation.decoder import decoder_for
    from intern_jax.mesh.layout import MeshConfig
    from intern_jax.mesh.process import prepare_process

    choose_devices(arguments)
    if arguments.tensor < 1 or jax.device_count() % arguments.tensor:
        raise UserError(f"--tensor is {arguments.tensor}: use a divisor of the number of devices, {jax.device_count()}")
    tokenizer = tokenizer_for(arguments.model)
    sampling_from(arguments, tokenizer)  # A wrong flag is refused before the weights are read.
    prepare_process()
    model = load_model(arguments.model, arguments.dtype or "auto", mesh=MeshConfig(tensor=arguments.tensor, zero=0))
    decoder_for(model, consume=True)
    return model, tokenizer


def sampling_from(arguments: argparse.Namespace, tokenizer: "Tokenizer | None" = None) -> "Sampling":
    from intern_jax.generation.sampling import Sampling

    tokenizer = tokenizer or tokenizer_for(arguments.model)
    given = {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
    return Sampling(**given, stop_strings=tuple(arguments.stop), tokenizer=tokenizer)
