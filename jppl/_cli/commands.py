"""The commands of the `jppl` program."""

import contextlib
import functools
import html
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import typer
from typer import Argument, Option

import jppl
from jppl._cli import score_files
from jppl._cli.settings import Settings
from jppl._reports.storage import to_json
from jppl._reports.surprise import surprise_html
from jppl._reports.tables import format_labels

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

_Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]


def main(argv: list[str] | None = None) -> None:
    with exit_on_error():
        if status := app(
            (sys.argv[1:] if argv is None else argv) or ["--help"], "jppl", standalone_mode=False
        ):
            sys.exit(status)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn bad input, or a lack of memory, into one printable line and exit status 1."""
    try:
        yield
    except (
        OSError,
        ValueError,
        NotImplementedError,
        typer.TyperException,
        jax.errors.JaxRuntimeError,
    ) as error:
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        line = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(message.split()))
        hint = " Try a smaller --window." if "RESOURCE_EXHAUSTED" in line else ""
        sys.exit(f"jppl: {line}{hint}")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"jppl {jppl.__version__}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Perplexity of GPT-2, Llama, Mistral, Qwen2 and Qwen3 models on your text."""


def _model_command(command: Callable[..., None]) -> None:
    """Register a command whose first parameter, `Settings`, expands to one option per field."""
    shared = inspect.signature(Settings).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        settings = Settings(**{name: arguments.pop(name) for name in shared})
        # By default an accelerator multiplies float32 matrices in lower precision.
        is_exact = settings.dtype == "float32"
        with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
            command(settings, **arguments)

    _, *own = inspect.signature(command).parameters.values()
    run.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    app.command()(run)


@_model_command
def evaluate(
    settings: Settings,
    *,
    as_json: _Json = False,
    per_document: Annotated[
        bool, Option("--per-document", help="Print the lines of `jppl score` in place of a report.")
    ] = False,
    page: Annotated[
        Path | None,
        Option("--html", metavar="PAGE.html", help="Also write each token, shaded by its NLL."),
    ] = None,
) -> None:
    """Print perplexity and bits per byte, with intervals."""
    if as_json and per_document:
        raise ValueError("--json prints the report, which --per-document replaces")
    if page is not None:
        settings.check_output("--html", page)
        if page.suffix not in (".html", ".htm"):
            raise ValueError(f"--html is {page}; expected the page to write, such as page.html")
    inputs, model = settings.open_inputs(), settings.load_model(settings.model)
    documents = settings.encode_documents(inputs, model)
    arguments = settings.plan_run(documents, inputs.count, settings.get_protocol(model))
    if page is None and not per_document:
        result = jppl.evaluate(*settings.get_pair(model), **arguments)
    else:
        scored: Iterable[jppl.ScoredDocument] = jppl.score(*settings.get_pair(model), **arguments)
        scored = scored if page is None else _write_page(page, model.decode, scored)
        if per_document:
            return _write_lines(sys.stdout, score_files.make_header(settings.model, model), scored)
        result = jppl.Report.from_documents(scored)
    print(json.dumps(result.to_dict()) if as_json else result)


@_model_command
def score(
    settings: Settings,
    *,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write. Default: standard output.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue --output, if it exists.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --output.")] = False,
) -> None:
    """Write one JSON line for each document."""
    with contextlib.ExitStack() as stack:
        if output is not None:
            settings.check_output("--output", output)
            stack.enter_context(score_files.lock_output(output, resume, overwrite))
        elif resume or overwrite:
            raise ValueError("--resume and --overwrite need --output")
        inputs, model = settings.open_inputs(), settings.load_model(settings.model)
        header, protocol = (
            score_files.make_header(settings.model, model),
            settings.get_protocol(model),
        )
        documents, count = settings.encode_documents(inputs, model), inputs.count
        if output is not None and resume and output.exists():
            scored_count = score_files.skip_scored(output, header, protocol, documents)
            count = count and count - scored_count
            print(f"jppl: resuming after {scored_count:,} document(s)", file=sys.stderr)
        results = jppl.score(
            *settings.get_pair(model), **settings.plan_run(documents, count, protocol)
        )
        file = output and stack.enter_context(output.open("a" if resume else "w", newline=""))
        _write_lines(file or sys.stdout, header, results)


@app.command()
def report(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE", help="From `jppl score` or `jppl evaluate --json`; summed."),
    ],
    compare: Annotated[
        Path | None, Option(metavar="FILE", help="Another model's scores of the same documents.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Print the report of saved scores. It needs no model."""
    first = score_files.read_report(files)
    if compare is None:
        return print(json.dumps(first.to_dict()) if as_json else first)
    second, names = score_files.read_report([compare]), ("+".join(map(str, files)), str(compare))
    comparison = jppl.compare(first, second, names=names)
    if not as_json:
        first_name, second_name = format_labels(names)
        return print(first_name, first, "", second_name, second, "", comparison, sep="\n")
    keys = "names", "metric", "difference", "perplexity_ratio"
    data = {key: getattr(comparison, key) for key in keys} | {"interval_95": comparison.interval()}
    print(json.dumps(to_json(data) | {"reports": [first.to_dict(), second.to_dict()]}))


@_model_command
def divergence(
    settings: Settings,
    *,
    reference: Annotated[
        str | None, Option(metavar="NAME", help="The model to compare with. Default: --model.")
    ] = None,
    quantize: Annotated[
        Literal["int8", "int4"] | None,
        Option(help="Use a copy of --model with layers of this type."),
    ] = None,
    quantize_head: Annotated[
        bool, Option("--quantize-head", help="Quantise its output layer too.")
    ] = False,
    as_json: _Json = False,
) -> None:
    """Print the KL of a model from a reference."""
    from jppl._cli.quantize import quantize_model

    if quantize is None and (reference is None or quantize_head):
        raise ValueError("--quantize is missing" if reference else "pass --reference or --quantize")
    inputs, model = settings.open_inputs(), settings.load_model(settings.model)
    base = model if reference is None else settings.load_model(reference)
    sizes = {len(each.params["embedding"]) for each in (base, model)}
    if len(sizes) > 1 or base.tokenizer.get_vocab() != model.tokenizer.get_vocab():
        raise ValueError(f"{settings.model} and {reference} have different vocabularies")
    model = model._replace(window=min(model.window, base.window))
    documents = settings.encode_documents(inputs, model)
    arguments = settings.plan_run(documents, inputs.count, settings.get_protocol(model))
    model = model if quantize is None else quantize_model(model, quantize, quantize_head)
    result = jppl.divergence(settings.get_pair(base), settings.get_pair(model), **arguments)
    print(json.dumps(result.to_dict()) if as_json else result)


def _write_lines(file: Any, header: dict[str, str], results: Iterable[jppl.ScoredDocument]) -> None:
    for document in results:
        print(score_files.format_line(header, document), end="", file=file, flush=True)


def _write_page(
    path: Path, decode: Callable[[list[int]], str], results: Iterable[jppl.ScoredDocument]
) -> Iterator[jppl.ScoredDocument]:
    """Add each document to an HTML page as it passes."""
    with path.open("w", encoding="utf-8") as page:
        page.write('<!doctype html>\n<meta charset="utf-8">\n<title>NLL by token</title>\n')
        for document in results:
            title = html.escape(f"{document.id}: perplexity {document.perplexity:,.2f}")
            print(f"<h3>{title}</h3>\n{surprise_html(decode, document)}", file=page, flush=True)
            yield document
