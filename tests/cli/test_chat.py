"""`--chat` scores exactly the assistant's tokens."""

import json
from pathlib import Path

import numpy as np
import pytest

import jppl
from jppl._cli.chat import ChatEncoder
from jppl._cli.inputs import Item
from jppl.models import load
from support import load_pretrained
from tiny_models import copy_model

MESSAGES = [
    {"role": "user", "content": "Say: Oui, café."},
    {"role": "assistant", "content": "Oui, café."},
    {"role": "user", "content": "Again, with spaces."},
    {"role": "assistant", "content": " Oui,\ncafé. "},
    {"role": "user", "content": "Thank you."},
]
HEADER = "{% for m in messages %}<|start|>{{ m.role }}\n"
TEMPLATES = {
    "plain": (
        HEADER + "{{ m.content }}<|end|> {% endfor %}",
        "Oui, café.<|end|> Oui,\ncafé. <|end|>",
    ),
    "trimmed, with a space before the EOS": (
        HEADER + "{{ m.content | trim }} <s>{% endfor %}",
        "Oui, café. <s>Oui,\ncafé. <s>",
    ),
    "last turn differs": (
        HEADER + "{{ '[]' if loop.last }}{{ m.content }}<|end|>{% endfor %}",
        "Oui, café.<|end|> Oui,\ncafé. <|end|>",
    ),
    "markers": (
        HEADER + "{% if loop.index == 2 %}{% generation %}{{ m.content }}<|end|>;"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}",
        "Oui, café.<|end|>;",
    ),
}


def encode_chat(directory, template, messages):
    model = load(directory)
    model.tokenizer.chat_template = template
    document = ChatEncoder(model.tokenizer).encode(Item("a:1", messages, None))
    return document, model.decode(np.array(document.tokens)[document.target_mask])


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_mask_covers_each_turn_and_its_end(template, expected, tiny_llama):
    document, scored = encode_chat(tiny_llama, template, MESSAGES)
    assert scored == expected
    assert document.num_bytes == len(expected.replace("<|end|>", "").replace(" <s>", "").encode())


def test_tool_calls_and_empty_turns(tiny_llama):
    template = HEADER + "{{ m.content or '' }}{{ m.tool_calls | join }}<|end|>{% endfor %}"
    turns = [{"content": None, "tool_calls": ["f(1)"]}, {"content": ""}]
    messages = [MESSAGES[0], *({"role": "assistant"} | turn for turn in turns)]
    assert encode_chat(tiny_llama, template, messages)[1] == "f(1)<|end|><|end|>"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "expected a list of objects"),
        ([{"from": "human", "value": "Hello"}], "expected a list of objects"),
        ([{"role": "gpt", "content": "Hello"}], "a 'role' is 'gpt'"),
        ([{"role": "user", "content": 3}], "'content' is 3"),
        (MESSAGES, "the chat template failed: Roles must alternate"),
    ],
)
def test_a_bad_chat_is_named(messages, message, tiny_llama, tmp_path, run_command):
    template = "{{ raise_exception('Roles must alternate') }}"
    model = copy_model(
        tiny_llama, tmp_path / "model", "tokenizer_config.json", chat_template=template
    )
    Path("chats").write_text(json.dumps({"messages": messages}))
    with pytest.raises(SystemExit, match=f"^jppl: chats:1: .*{message}"):
        run_command("evaluate", "chats", "--chat", "--model", model)


@pytest.mark.long
@pytest.mark.optimised
@pytest.mark.lm_eval
def test_smollm2_instruct_matches_dense_logits_from_transformers(run_command):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    directory, chats = tokenizer.name_or_path, [MESSAGES, MESSAGES[:2]]
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float64)
    Path("chats").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    lines = run_command("score", "chats", "--chat", "--model", directory).splitlines()
    for chat, line in zip(chats, lines, strict=True):
        actual = jppl.ScoredDocument.from_dict(json.loads(line))
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        mask = np.zeros(len(ids), bool)
        for index in range(1, len(chat), 2):  # From the generation prompt to the next EOS.
            prompt = tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            mask[start : ids.index(tokenizer.eos_token_id, start) + 1] = True
        log_probs = reference(torch.tensor([ids])).logits[0].log_softmax(-1).detach().numpy()
        expected = -log_probs[np.arange(len(ids) - 1), ids[1:]][mask[1:]]
        assert actual.tokens.tolist() == ids and actual.scored.tolist() == mask.tolist()
        np.testing.assert_allclose(actual.token_nll[mask], expected, rtol=0, atol=1e-4)
        byte_count = sum(len(turn["content"].encode()) for turn in chat[1::2])
        assert actual.bits_per_byte == pytest.approx(expected.sum() / np.log(2) / byte_count, 1e-5)
