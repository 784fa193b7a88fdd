"""`jppl evaluate`, `report` and `divergence`."""

import html
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jppl
from jppl._cli import settings
from jppl._cli.quantize import round_blocks
from jppl._kernels.config import KernelConfig
from jppl.models import load
from kernel_support import HAS_HOPPER, use_kernel
from support import ROOT, get_wikitext_path, load_pretrained
from tiny_models import BOS, PASSAGE, copy_model

TEXTS = ["Déjà <b>vu</b>", "", PASSAGE[:70], PASSAGE[:300]]


@pytest.fixture(autouse=True)
def _write_rows(_use_temporary_directory):
    groups = ["a", None, ["a", "b"], 7]
    rows = [{"text": text, "tags": group} for text, group in zip(TEXTS, groups, strict=True)]
    Path("<i>.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("distilbert/distilgpt2", [5408, 22818.159, 67.9882, 1.351992]),
        ("HuggingFaceTB/SmolLM2-135M", [5575, 18649.120, 28.3644, 1.104973]),
    ],
)
def test_matches_lm_eval_on_wikitext(name, expected):
    load_pretrained(name)
    text = b"".join(get_wikitext_path().read_bytes().splitlines(keepends=True)[:100])
    command = [sys.executable, "-m", "jppl", "evaluate", "-", "--model", name, "--json"]
    output = subprocess.check_output(
        [*command, "--window=256", "--no-repeat-bos"], input=text, cwd=ROOT
    )
    actual = [
        json.loads(output)[key] for key in ("tokens", "total_nll", "perplexity", "bits_per_byte")
    ]
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.long
def test_the_hopper_kernel_matches_xla_on_wikitext(run_command, monkeypatch):
    tokenizer = load_pretrained().tokenizer
    tokens = tokenizer.encode(get_wikitext_path().read_text("utf-8")[:3000])[:256]
    Path("text.txt").write_text(tokenizer.decode(tokens), "utf-8")
    monkeypatch.setattr(settings, "_make_mesh", lambda: None)  # The interpreter has no mesh.
    command = "evaluate", "text.txt", "--json", "--dtype=bfloat16", "--window=256", "--batch-size=1"
    expected = json.loads(run_command(*command, "--implementation=xla"))
    # The interpreter's time goes with the number of tiles. tests/kernels has the default sizes.
    large_tiles = KernelConfig(tile_m=256, tile_n=512, cluster_size=1)
    with use_kernel(**({} if HAS_HOPPER else {"forward": large_tiles})) as output:
        run_command(*command, "--implementation=mosaic_gpu")
    actual = json.loads(output.getvalue())
    assert actual["tokens"] == 256
    assert actual["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)


@pytest.mark.skipif(HAS_HOPPER, reason="The kernel runs here.")
def test_the_hopper_kernel_is_rejected_on_another_device(tiny_llama, run_command):
    options = "--dtype=bfloat16", "--implementation=mosaic_gpu", "--model", tiny_llama
    with pytest.raises(SystemExit, match=r"H100|compute capability"):
        run_command("evaluate", "<i>.jsonl", *options)


@pytest.mark.parametrize("options", [[], ["--no-pack"], ["--batch-size=2"]], ids=str)
def test_evaluate_matches_dense_logits_on_every_local_device(options, tiny_llama, run_command):
    output = run_command(
        "evaluate", "<i>.jsonl", "--model", tiny_llama, "--group-field=tags", "--json", *options
    )
    report, model = jppl.Report.from_dict(json.loads(output)), load(tiny_llama)
    rows = np.array([[BOS, *text.encode().ljust(300)] for text in TEXTS])
    logits = np.array(jax.jit(model.apply)(model.params, rows[:, :-1]).logits(), float)
    nll = -np.take_along_axis(scipy.special.log_softmax(logits, -1), rows[:, 1:, None], -1)
    expected = [row[: len(text.encode())].sum() for row, text in zip(nll, TEXTS, strict=True)]
    assert_allclose(report.by_document["total_nll"], expected, rtol=1e-5)
    counts = {label: group.num_documents for label, group in report.by_group.items()}
    assert counts == {"a": 2, None: 1, "b": 1, 7: 1}


def test_the_lines_of_each_document_add_up_to_the_report(tiny_llama, run_command):
    Path("plain.txt").write_text("A plain file.")
    common = "<i>.jsonl", "plain.txt", "--window=32", f"--model={tiny_llama}"
    Path("report.json").write_text(run_command("evaluate", *common, "--json"))
    Path("lines").write_text(run_command("evaluate", *common, "--per-document", "--html=page.html"))
    assert run_command("report", "lines") == run_command("report", "report.json")
    lines = list(map(json.loads, Path("lines").read_text().splitlines()))
    assert [line["id"] for line in lines] == [*(f"<i>.jsonl:{i}" for i in range(1, 5)), "plain.txt"]
    assert lines[1]["perplexity"] is None and lines[4]["group"] == "plain.txt"
    assert lines[4]["bits_per_byte"] == pytest.approx(lines[4]["total_nll"] / 13 / np.log(2))
    visible = html.unescape(re.sub("<[^>]*>", "", Path("page.html").read_text("utf-8")))
    assert all(text in visible for text in (*TEXTS, "<i>.jsonl:1"))


def test_report_compares_two_models_and_does_not_mix_them(tiny_llama, run_command):
    for dtype in ("float32", "bfloat16"):
        run_command(
            "score", "<i>.jsonl", "--model", tiny_llama, "--dtype", dtype, "--output", dtype
        )
    data = json.loads(run_command("report", "bfloat16", "--compare", "float32", "--json"))
    first, second = (report["mean_nll"] for report in data["reports"])
    assert data["difference"] == pytest.approx(first - second) and 0 < abs(first - second) < 0.05
    assert "bfloat16 - float32 = " in run_command("report", "bfloat16", "--compare", "float32")
    Path("twice").write_text(Path("float32").read_text() * 2)
    for files, message in [
        (["float32", "bfloat16"], "another model's scores"),
        (["float32", "float32"], "count documents twice"),
        (["twice"], "twice:5: has '<i>.jsonl:1' for a second time"),
        (["<i>.jsonl"], "is not a line from `jppl score`"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_command("report", *files)


def test_rounding_is_within_half_a_step_of_each_block():
    weights = np.random.default_rng(0).normal(size=(2, 64, 5)).astype(np.float32)
    weights[0, :32] *= 100
    weights[1, :32, 0] = 0
    steps = np.abs(weights).reshape(2, 2, 32, 5).max(2).repeat(32, 1) / 7
    errors = np.abs(round_blocks(weights, "int4") - weights)
    assert (errors <= 0.5001 * steps).all() and errors.sum() > 0.2 * steps.sum()


@pytest.mark.long
def test_divergence_grows_with_the_quantization_error(tiny_gpt2, tmp_path, run_command):
    def get_kl(*options):
        output = run_command("divergence", "<i>.jsonl", "--model", tiny_gpt2, "--json", *options)
        return json.loads(output)["mean_kl"]

    int8, int4 = get_kl("--quantize=int8"), get_kl("--quantize=int4")
    assert 0 < 30 * int8 < int4 < get_kl("--quantize=int4", "--quantize-head")
    other = copy_model(tiny_gpt2, tmp_path / "other", layer_norm_epsilon=0.1)
    assert get_kl("--reference", tiny_gpt2) < 1e-6 < 1e-3 < get_kl("--reference", other)
    copy_model(tiny_gpt2, other, "tokenizer_config.json", pad_token="<pad>")
    with pytest.raises(SystemExit, match="different vocabularies"):
        get_kl("--reference", other)


def test_bos_selects_the_first_token(tiny_llama, run_command):
    command = "evaluate", "<i>.jsonl", "--model", tiny_llama, "--json"
    model = load(tiny_llama)
    documents = [model.encode(text) for text in TEXTS]
    expected = jppl.evaluate(model.apply, model.params, documents, window=512, bos_id=ord("a"))
    token = model.tokenizer.convert_ids_to_tokens(ord("a"))
    actual = json.loads(run_command(*command, f"--bos={token}"))
    assert actual["total_nll"] == pytest.approx(expected.total_nll, rel=1e-5)


def test_a_missing_model_directory_is_named(run_command):
    with pytest.raises(SystemExit, match=r"\./tuned: there is no such directory"):
        run_command("evaluate", "<i>.jsonl", "--model", "./tuned")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate --window=65", "--window is 65; expected 1 to 64"),
        ("evaluate --window=0", "--window is 0"),
        ("evaluate --stride=99", "`stride` is 99"),
        ("evaluate --bos=unknown", "--bos is 'unknown'; expected one token"),
        ("evaluate --dtype=int8", "'--dtype'"),
        ("evaluate --implementation=cudnn", "'--implementation'"),
        ("evaluate --windw=3", "No such option"),
        ("evaluate --group-field=domain", "give --group-field one of"),
        ("evaluate --html=page.txt", "expected the page to write"),
        ("evaluate . --html=page.html", "among the inputs"),
        ("evaluate --json --per-document", "--json prints the report"),
        ("evaluate \x1b[2J", r"\\x1b\[2J: No such file"),
        ("score --output=<i>.jsonl --overwrite", "among the inputs"),
        ("score --output=scores.jsonl.gz", "expected an uncompressed file"),
        ("score --output=absent/scores.jsonl", "directory does not exist"),
        ("score --resume", "need --output"),
        ("divergence", "pass --reference or --quantize"),
    ],
)
def test_bad_options_get_one_line(arguments, message, tiny_gpt2, run_command):
    with pytest.raises(SystemExit, match=rf"^jppl: [^\n]*{message}[^\n]*$"):
        run_command(*arguments.split(), "<i>.jsonl", "--model", tiny_gpt2)


@pytest.mark.long
def test_the_process_prints_only_the_error_and_fails(tiny_gpt2):
    command = [sys.executable, "-m", "jppl", "evaluate", "-", "--chat", "--model", tiny_gpt2]
    result = subprocess.run(command, input="", cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert (
        result.stderr == "jppl: --chat needs a model with a chat template, and --model has none\n"
    )


def test_the_version_and_the_help(run_command):
    assert run_command("--version") == f"jppl {jppl.__version__}\n"
    assert all(name in run_command() for name in ("evaluate", "score", "report", "divergence"))
