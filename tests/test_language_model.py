"""The stand-in of lesson 12 behaves like the real GPT-2, and the loader says in one line what is missing."""

import copy
import importlib.util
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

from autograder.lessons.language_model import pretrained
from autograder.lessons.language_model.stand_in import TinyGPT2
from autograder.paths import SOLUTIONS
from autograder.proving.source import read_answers, read_exercises

LESSON = SOLUTIONS / "12_language_model"
IDS = torch.tensor([[22, 22, 3, 9, 4, 1], [5, 0, 7, 22, 2, 22]])
MASK = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]])
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    monkeypatch.setenv("USE_TF", "0")
    monkeypatch.delenv(pretrained.FOLDER_VARIABLE, raising=False)


@pytest.fixture
def real():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 23, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=22, eos_token_id=22)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


@pytest.fixture
def stand_in(real):
    model = TinyGPT2(23, 8, 2, dropout=False)
    model.load_state_dict(real.state_dict())
    return model.eval()


def test_the_stand_in_has_the_names_and_the_tie_of_the_real_model(real, stand_in):
    assert list(dict(stand_in.named_parameters())) == list(dict(real.named_parameters()))
    for name, module in stand_in.named_modules():
        if list(module.parameters(recurse=False)):
            assert type(module).__name__ == type(real.get_submodule(name)).__name__
    assert all(getattr(real.config, name) == value for name, value in vars(stand_in.config).items())


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True},
        {"logits_to_keep": 2},
        {"labels": IDS.masked_fill(MASK == 0, -100)},
        {"labels": IDS, "num_items_in_batch": 3},
        {"labels": torch.full_like(IDS, -100)},
    ],
    ids=" ".join,
)
def test_the_stand_in_gives_the_real_output(real, stand_in, options):
    ours, theirs = stand_in(IDS, **options), real(IDS, **options)
    for field in ("logits", "loss", "hidden_states"):
        assert_close(getattr(ours, field), getattr(theirs, field), equal_nan=True, **CLOSE)
    assert_close(ours[0], theirs[0], equal_nan=True, **CLOSE)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("has_positions", [False, True])
def test_padding_does_the_same_to_both(real, stand_in, has_mask, has_positions):
    options = {"attention_mask": MASK if has_mask else None}
    options["position_ids"] = (MASK.cumsum(1) - 1).clamp(min=0) if has_positions else None
    assert_close(stand_in(IDS, **options).logits[MASK == 1], real(IDS, **options).logits[MASK == 1], **CLOSE)


def answers_to(name):
    rights = [known.answer for known in read_answers(LESSON / "answers.py").rights if known.exercise == name]
    return [read_exercises(LESSON / f"{LESSON.name}.py")[name].solution, *rights]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("score_continuations", (IDS, MASK, torch.tensor([1, 2]))),
        ("logit_lens", (IDS,)),
        ("patch_activation", (IDS, IDS.flip(0), 0, 2)),
        ("steer", (IDS, 0, torch.linspace(-3, 3, 8), 3)),
    ],
)
def test_right_answers_work_on_the_real_model(real, stand_in, name, arguments):
    for answer in answers_to(name):
        assert_close(answer(real, *arguments), answer(stand_in, *arguments), **CLOSE)


def test_adapters_train_and_merge_in_the_real_model(real, stand_in, tmp_path):
    names = ["transformer.h.0.attn.c_proj", "transformer.h.1.mlp.c_fc", "lm_head"]
    steps = zip(*map(answers_to, ("add_lora", "adamw_groups", "fine_tune", "merge_lora")), strict=True)
    for number, (add_lora, adamw_groups, fine_tune, merge_lora) in enumerate(steps):
        losses = []
        for model in map(copy.deepcopy, (real, stand_in)):
            torch.manual_seed(0)
            add_lora(model, names, 2, 4)
            optimizer = torch.optim.AdamW(adamw_groups(model, 0.1), lr=0.02)
            losses.append(fine_tune(model, optimizer, [[(IDS, IDS)]] * 3, tmp_path / f"{number}-{len(losses)}.pt"))
            trained = model(IDS).logits
            merge_lora(model, names)
            assert_close(model(IDS).logits, trained, **CLOSE)
        assert_close(*losses, **CLOSE)
        assert losses[0][-1] < losses[0][0]


@pytest.fixture
def folder(real, tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    real.save_pretrained(tmp_path / "model")
    ByteLevelBPETokenizer({"a": 0, "<|endoftext|>": 1}, []).save(str(tmp_path / "model/tokenizer.json"))
    return tmp_path / "model"


@pytest.fixture
def hub(real, tmp_path, monkeypatch):
    """The client, with an empty cache and no network."""
    import huggingface_hub
    import huggingface_hub.constants

    def refuse(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    return huggingface_hub


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(pretrained, "_status_line", lambda: lines.append)
    return lines


def expect_one_line(said, words, folder=None):
    said.clear()
    assert pretrained.load_distilgpt2(folder) == (None, None)
    (line,) = said
    assert words in line and "every exercise works" in line and "\n" not in line


def test_without_the_package(said, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    expect_one_line(said, "pip install")


def test_with_a_package_that_cannot_be_imported(said, hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    expect_one_line(said, "cannot be imported")


def test_without_a_network_or_with_one_that_breaks(said, hub, monkeypatch):
    expect_one_line(said, "does not answer")
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda *args, **kwargs: None)
    expect_one_line(said, "stopped with ConnectionError")


def test_a_folder_that_is_incomplete_or_damaged(said, hub, folder):
    (folder / "model.safetensors").write_bytes(b"cut short")
    expect_one_line(said, "cannot load", folder)
    (folder / "model.safetensors").unlink()
    expect_one_line(said, "has no model.safetensors", folder)


@pytest.mark.parametrize("route", ["argument", "variable", "cache"])
def test_files_on_the_machine_need_no_network(said, hub, real, folder, route, monkeypatch, tmp_path, capfd):
    if route == "variable":
        monkeypatch.setenv(pretrained.FOLDER_VARIABLE, str(folder))
    elif route == "cache":
        cached, commit = tmp_path / "cache/models--distilbert--distilgpt2", "0" * 40
        for part in ("refs", "snapshots"):
            (cached / part).mkdir(parents=True)
        (cached / "refs/main").write_text(commit)
        folder.rename(cached / "snapshots" / commit)
    capfd.readouterr()
    model, tokenizer = pretrained.load_distilgpt2(folder if route == "argument" else None)
    assert capfd.readouterr().err == ""
    assert not model.training and tokenizer.pad_token_id == tokenizer.eos_token_id
    assert_close(model(IDS).logits, real(IDS).logits)


def test_a_download_shows_its_progress_and_then_takes_it_away(hub, folder, monkeypatch, tmp_path):
    said, shown = [], threading.Event()
    blobs = tmp_path / "cache/models--distilbert--distilgpt2/blobs"
    blobs.mkdir(parents=True)

    def download(name, file):
        (blobs / "weights.incomplete").write_bytes(bytes(12 * 10**6))
        shown.wait(30)
        return str(folder / file)

    def say(line):
        said.append(line)
        if "[#....." in line and "12 of 354 MB" in line:
            shown.set()

    monkeypatch.setattr(pretrained, "_status_line", lambda: say)
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda *args, **kwargs: None)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert pretrained.load_distilgpt2()[0] is not None
    assert shown.is_set() and said[-1] == pretrained._TITLE
