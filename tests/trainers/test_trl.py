"""trl's trainers with LoRA and gradient checkpointing."""

import math

import pytest
import scenario
import transformers
from scenario import BAD_BATCH, STEPS
from support import code_of

import guarded

pytestmark = pytest.mark.slow
WORDS = ["<pad>", "<eos>", "<new>", *"abcdefghijklm"]


@pytest.fixture
def make(tmp_path):
    """The bad batch has a token that was added to the vocabulary, but never given an embedding."""
    trl = pytest.importorskip("trl")
    import datasets
    import peft
    import tokenizers

    exec(code_of("trainers.md", __file__), page := {})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )

    def make(name, reentrant=False, inner="aot_eager", new_token=True, rerun=None, **arguments):
        model, texts = scenario.llama(), []
        for row in scenario.rows():
            texts.append([WORDS[index] for index in row["input_ids"]])
        if new_token:
            texts[2 * BAD_BATCH][1] = "<new>"
            model.model.embed_tokens.weight.data[WORDS.index("<new>")] = math.nan
        if name == "SFT":
            rows = [{"text": " ".join(text) + " "} for text in texts]
        else:
            parts = {"prompt": slice(2), "chosen": slice(2, 4), "rejected": slice(4, 6)}
            rows = [{k: " ".join(text[at]) + " " for k, at in parts.items()} for text in texts]

        args = getattr(trl, f"{name}Config")(
            str(tmp_path),
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            **{"bf16": False, **scenario.ARGUMENTS, **arguments},
        )
        return page[f"{name}Trainer"](
            model,
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[scenario.Planting],
            backend=guarded.backend(inner=inner, rerun=rerun),
        )

    return make


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SFT", {"inner": "inductor"}),
        ("SFT", {"reentrant": True, "bf16": True}),
        ("DPO", {}),
        ("DPO", {"reentrant": True}),
    ],
)
def test_bad_steps_are_skipped_and_the_run_resumes(make, name, options):
    token, layer = scenario.train_and_resume(lambda: make(name, **options))
    assert token.phase == "parameter", token
    assert token.tensor.endswith("model.embed_tokens.weight"), token
    scenario.assert_blames_the_layer(layer)


def test_a_fault_in_the_eager_loss_of_dpo_gets_its_line(make):
    """The reference model gave both answers of one pair a probability of 0."""
    trainer = make("DPO", new_token=False, rerun=True, precompute_ref_log_probs=True)
    impossible = dict.fromkeys(["ref_chosen_logps", "ref_rejected_logps"], -math.inf)
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row, index: {**row, **impossible} if index == 2 * BAD_BATCH else row,
        with_indices=True,
    )
    with scenario.skipped_steps() as faults:
        assert trainer.train().global_step == STEPS
    pair, layer = faults
    assert pair.step == BAD_BATCH
    assert pair.file.endswith("dpo_trainer.py"), pair
    assert (pair.phase, pair.exact) == ("input", True), pair
    assert pair.tensor in ("inputs['ref_chosen_logps']", "inputs['ref_rejected_logps']"), pair
    scenario.assert_blames_the_layer(layer)
