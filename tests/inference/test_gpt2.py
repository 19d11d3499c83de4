"""Export and import, against `transformers` itself."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import tinygpt
from tests.conftest import need
from tinygpt.api.load import TrainedModel
from tinygpt.data.tokenizing.subwords import fit_bpe
from tinygpt.data.tokenizing.tokenizers import ByteTokenizer, CharacterTokenizer, IdTokenizer, LibraryTokenizer
from tinygpt.inference.gpt2_export import export_gpt2
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL
from tinygpt.settings.data import DataSettings
from tinygpt.system.errors import InputError
from tinygpt.training.sources import fetch, with_tokenizer

TEXT = " Naïve ,  said\r\n\tthe 三国 🐉 .\x00\x7f\xad "
TOKENS = torch.randint(256, (3, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def their_model(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes | options, bos_token_id=None, eos_token_id=None)).eval()
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "gelu", "biases": "none", "dropout": 0.2},
        {"activation": "relu-squared", "tied_head": False, "feedforward_ratio": 1.5},
        {"activation": "relu", "head_bias": True},
        {"feedforward": "linear", "tied_head": False, "head_bias": True, "norm_epsilon": 1e-2},
        {"base_width": 3},
        {"base_width": 32, "base_heads": 1, "head_bias": True, "biases": "none"},
        LEANEXE_MODEL.model_dump(exclude_defaults=True),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_an_export_has_the_same_logits_in_transformers_and_back(random_checkpoint, tmp_path, options, dtype, tolerance):
    checkpoint = random_checkpoint(dtype=dtype, **options)
    export_gpt2(checkpoint, tmp_path)
    theirs, loading = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    ours = TrainedModel(checkpoint).model(TOKENS)
    torch.testing.assert_close(theirs(TOKENS).logits, ours, rtol=0, atol=tolerance)
    torch.testing.assert_close(tinygpt.load(tmp_path).model(TOKENS), ours, rtol=0, atol=tolerance)


def fitted(library):
    library.train_from_iterator([TEXT] * 3, show_progress=False)
    return library.to_str()


@pytest.mark.parametrize(
    "make",
    [
        ByteTokenizer,
        lambda: ByteTokenizer(bytes(dict.fromkeys(TEXT.encode()))),
        lambda: CharacterTokenizer("".join(sorted(set(TEXT)))),
        lambda: LibraryTokenizer(fitted(BertWordPieceTokenizer()), "wordpiece"),
        lambda: LibraryTokenizer(fitted(ByteLevelBPETokenizer())),
        lambda: fit_bpe(np.frombuffer(TEXT.encode(), np.uint8), [(0, len(TEXT.encode()))], DataSettings()),
    ],
    ids=["bytes", "seen-bytes", "characters", "wordpiece", "file", "bpe"],
)
def test_an_export_brings_its_tokenizer(random_checkpoint, tmp_path, make):
    checkpoint = random_checkpoint(make(), context=64)
    export_gpt2(checkpoint, tmp_path / "out")
    is_lossy = checkpoint.tokenizer.kind == "wordpiece"
    text = TEXT.partition("\0")[0] if is_lossy else TEXT  # It drops control characters, so we refuse them.
    theirs, ids = AutoTokenizer.from_pretrained(tmp_path / "out"), checkpoint.tokenizer.encode(text)
    assert dict(theirs(text)) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
    assert len(theirs) == checkpoint.tokenizer.vocabulary
    assert is_lossy or theirs.decode(ids) == text
    alone = (tmp_path / "out/model.safetensors").rename(tmp_path / "alone.safetensors")
    assert tinygpt.load(alone).tokenizer.encode(text) == ids


@pytest.mark.parametrize("options", [{}, {"tied_head": False, "head_bias": True}], ids=str)
def test_an_export_has_a_row_for_every_id_and_adds_no_special_tokens(random_checkpoint, tmp_path, options):
    library = ByteLevelBPETokenizer()
    fitted(library)
    library.add_special_tokens(["<s>"])
    library.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", library.token_to_id("<s>"))])
    library.save(file := str(tmp_path / "tokenizer.json"))
    checkpoint = random_checkpoint(IdTokenizer(256), **options)
    export_gpt2(with_tokenizer(checkpoint, file), out := tmp_path / "out")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert tokenizer(TEXT).input_ids == library.encode(TEXT, add_special_tokens=False).ids
    assert model.config.vocab_size == len(tokenizer) == tinygpt.load(out).tokenizer.vocabulary > 256
    ours = TrainedModel(checkpoint).model(TOKENS).log_softmax(-1)
    torch.testing.assert_close(model(TOKENS).logits.log_softmax(-1)[..., :256], ours, rtol=0, atol=1e-5)


def test_an_exported_tokenizer_drops_no_character(random_checkpoint, tmp_path):
    export_gpt2(random_checkpoint(CharacterTokenizer("ab")), tmp_path)
    with pytest.raises(Exception, match="<unk>"):
        AutoTokenizer.from_pretrained(tmp_path)("abc")
    with pytest.raises(InputError, match="'c' is not in"):
        tinygpt.load(tmp_path).tokenizer.encode("abc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "bdh", "neuron_ratio": 2}, "BDH's linear attention"),
        ({"positions": "rotary", "qk_norm": True, "norm": "rms"}, "rotary.*normalised queries.*RMS norm"),
        ({"convolution": 2}, "a convolution"),
        ({"feedforward": "swiglu", "previous_token": True, "hashed_pairs": 1}, "previous token.*pairs.*gated feed"),
    ],
)
def test_other_shapes_say_what_is_in_the_way(random_checkpoint, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export_gpt2(random_checkpoint(**options), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_overwrites_nothing(random_checkpoint, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for output in (tmp_path, tmp_path / "config.json", tmp_path / "config.json/below"):
        with pytest.raises(InputError, match="--output"):
            export_gpt2(random_checkpoint(), output)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "dtype", "shard"),
    [
        ({}, torch.float32, "1GB"),
        ({"tie_word_embeddings": False, "n_inner": 12, "activation_function": "relu"}, torch.float16, "4KB"),
        ({"activation_function": "linear"}, torch.bfloat16, "1GB"),
    ],
)
def test_a_folder_from_transformers_has_the_same_logits(tmp_path, options, dtype, shard):
    theirs = their_model(**options).to(dtype)
    theirs.save_pretrained(tmp_path, max_shard_size=shard)
    torch.testing.assert_close(tinygpt.load(tmp_path).model(TOKENS), theirs.float()(TOKENS).logits)


def test_a_url_finds_the_files_beside_it(tmp_path, served):
    theirs = their_model()
    theirs.save_pretrained(tmp_path)
    torch.testing.assert_close(tinygpt.load(f"{served}/model.safetensors").model(TOKENS), theirs(TOKENS).logits)


@pytest.mark.parametrize("layout", ["in-out", "out-in"])
def test_bare_weights_need_their_heads_and_tokenizer(tmp_path, layout):
    theirs, path = their_model(vocab_size=300), tmp_path / "weights.safetensors"
    state = {
        name.replace("wte.weight", "wte").replace("wpe.weight", "wpe"): (
            values.t().contiguous() if layout == "out-in" and name.startswith("h.") else values
        )
        for name, values in theirs.transformer.state_dict().items()
    }
    safetensors.torch.save_file(state, path)
    with pytest.raises(InputError, match="how many heads"):
        fetch(str(path))
    with pytest.raises(InputError, match="no tokenizer for their 300 ids"):
        fetch(str(path), given={"model.heads": 2})
    (tmp_path / "mine.json").write_text(ByteTokenizer().to_json())
    checkpoint = fetch(str(path), given={"model.heads": 2, "data.tokenizer_file": tmp_path / "mine.json"})
    torch.testing.assert_close(TrainedModel(checkpoint).model(TOKENS), theirs(TOKENS).logits[..., :256])
    assert (checkpoint.tokenizer.vocabulary, len(checkpoint.weights["token"])) == (256, 256)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "llama"}, {}, "model_type = 'llama'"),
        ({"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx"),
        ({"activation_function": "silu"}, {}, "activation 'silu'"),
        ({"n_embd": 16}, {}, "n_embd = 16, but the weights have 8"),
        ({"n_head": 3}, {}, "multiple of model.heads"),
        ({"n_head": "many"}, {}, "valid integer"),
        ({}, {"transformer.h.1.ln_2.bias": None}, "h.1.ln_2.bias is missing"),
        ({}, {"transformer.wpe.weight": None}, "no matrix wpe.weight"),
        ({}, {"score.weight": torch.ones(2, 8)}, "score.weight is no part of GPT-2"),
        ({}, {"transformer.ln_f.bias": torch.ones(9)}, r"ln_f.bias has the shape \[9\]"),
        ({}, {"transformer.ln_f.bias": torch.full([8], torch.nan)}, "not finite"),
        ({}, {"transformer.ln_f.bias": torch.ones(8, dtype=torch.int8)}, "has type I8"),
    ],
)
def test_what_is_not_gpt2_is_refused(tmp_path, config, tensors, message):
    their_model().save_pretrained(tmp_path)
    state = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes()) | tensors
    safetensors.torch.save_file({k: v for k, v in state.items() if v is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | config))
    with pytest.raises(InputError, match=message):
        fetch(str(tmp_path))


@pytest.mark.slow
def test_the_real_distilgpt2_goes_in_and_out(tmp_path):
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
    try:
        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except Exception as error:
        need(None, f"distilbert/distilgpt2 cannot be downloaded: {error}")
    prompt = "The naïve dragon of 三国 said,<|endoftext|> Once upon a"
    their_tokenizer, theirs = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    checkpoint, inputs = fetch(folder), their_tokenizer(prompt, return_tensors="pt")
    ours, logits = TrainedModel(checkpoint), theirs(**inputs).logits
    assert [ours.tokenizer.encode(prompt)] == inputs.input_ids.tolist()
    torch.testing.assert_close(ours.model(inputs.input_ids), logits, rtol=1e-5, atol=1e-4)
    greedy = theirs.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
    assert ours.generate(prompt, tokens=12, temperature=0) == their_tokenizer.decode(greedy)

    export_gpt2(checkpoint, tmp_path)
    exported_inputs = AutoTokenizer.from_pretrained(tmp_path)(prompt, return_tensors="pt")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(**exported_inputs).logits, logits)
    (tmp_path / "model.safetensors").unlink()


def test_the_older_tokenizer_files_serve_too(tmp_path):
    library = ByteLevelBPETokenizer()
    library.train_from_iterator([TEXT] * 3, show_progress=False, special_tokens=["<|endoftext|>"])
    library.save_model(str(tmp_path))
    their_model(vocab_size=library.get_vocab_size()).save_pretrained(tmp_path)
    text = TEXT + "<|endoftext|>"
    assert fetch(str(tmp_path)).tokenizer.encode(text) == AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
