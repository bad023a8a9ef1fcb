import argparse
import inspect
import io
import random
import textwrap

import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2 as schema

from intern_jax.errors import UserError
from intern_jax.text.tokenizer import load_tokenizer
from intern_jax.text.tokenizer_training import train_tokenizer

CHINESE = "你好，世界。今天的天气很好——我们去公园散步吧……\n请介绍一下你自己。我是一个语言模型，可以回答问题。\n"


@pytest.fixture(scope="session")
def corpus():
    return [inspect.getsource(argparse), inspect.getsource(textwrap), CHINESE * 50]


@pytest.fixture(scope="session")
def fuzzed():
    """Seeded texts that mix scripts, white space, digits and fragments of control tokens."""
    atoms = [
        *"ab etr\n\n\r\t\0.,-=_<>|[]0123你好天气，。—…Ｅｚé\u0301ก\u0e34🦙\ufeff\u3000",
        "  ",
        "the",
        "self",
        "im_end",
    ]
    draw = random.Random(0)
    runs = [atom * count for atom in atoms for count in (2, 3, 7, 33, 130)]
    return ["", "<0x41>", *runs, *("".join(draw.choices(atoms, k=draw.randint(1, 40))) for _ in range(1000))]


@pytest.fixture(scope="session")
def model_files(corpus, tmp_path_factory):
    """Small SentencePiece models built the way InternLM2's, Llama 2's and the library's default are."""

    def train(**options):
        written = io.BytesIO()
        lines = iter("".join(corpus).splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=written, vocab_size=900, minloglevel=2, num_threads=1, **options
        )
        return schema.ModelProto.FromString(written.getvalue())

    bpe = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    models = {
        "internlm2": train(**bpe, remove_extra_whitespaces=False, add_dummy_prefix=False, user_defined_symbols=["——"]),
        "llama2": train(**bpe, remove_extra_whitespaces=False),
        "unigram": train(),
    }
    models["internlm2"].pieces.add(piece="\0", score=-1000)
    models["internlm2"].pieces.add(piece="\n", score=-1001)
    models["internlm2"].pieces.add(piece="\n\n", score=-1002)
    for number in range(147):
        models["internlm2"].pieces.add(piece=f"[UNUSED_TOKEN_{number}]", type="USER_DEFINED")
    folder = tmp_path_factory.mktemp("sentencepiece")
    for name, model in models.items():
        (folder / f"{name}.model").write_bytes(model.SerializeToString())
    return {name: folder / f"{name}.model" for name in models}


@pytest.fixture(scope="session")
def small(model_files, corpus):
    return {name: load_tokenizer(path) for name, path in model_files.items()} | {"bpe": train_tokenizer(corpus, 900)}


@pytest.fixture(scope="session")
def real_file(real_data):
    return real_data / "tokenizer/tokenizer_internlm2.model"


@pytest.fixture(scope="session")
def real(real_file):
    return load_tokenizer(real_file)


@pytest.fixture(scope="session")
def smollm2():
    try:
        return {name: load_tokenizer(f"HuggingFaceTB/{name}") for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct")}
    except UserError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(str(error))
