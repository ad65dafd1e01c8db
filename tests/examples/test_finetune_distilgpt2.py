import importlib

import pytest

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def finetune(tmp_path_factory):
    """Runs the example on a tiny GPT-2 in a folder, so that nothing is downloaded."""
    folder = tmp_path_factory.mktemp("gpt2")
    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=32, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    main = importlib.import_module("examples.finetune_distilgpt2").main
    common = ["--model", str(folder), "--inner", "aot_eager", "--length", "8", "--device", "cpu"]
    return lambda *flags: main([*common, *flags])


def test_twenty_steps_give_no_alarm_and_the_plain_losses(finetune, capsys):
    finetune()
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert len(rows) == 20
    assert all(ours == theirs for _, ours, theirs in rows)


@pytest.mark.parametrize(("phase", "op", "block"), [("forward", "log", 1), ("backward", "sqrt", 0)])
def test_a_fault_is_blamed_on_its_block_and_line(finetune, capsys, phase, op, block):
    finetune("--fault", phase, "--block", str(block))
    report = capsys.readouterr().out
    assert f"born in the {phase} pass of `{op}`, step 0" in report
    assert "probably" not in report
    assert f"transformer.h.{block}.mlp.act" in report
    assert f"torch.{op}(x" in report


def test_a_block_that_is_not_there(finetune):
    with pytest.raises(SystemExit, match="from 0 to 1"):
        finetune("--fault", "forward", "--block", "2")
