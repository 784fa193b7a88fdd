"""The options that every command with a model shares, and what they imply."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import jax
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh
from typer import Argument, Option

from jppl import Document
from jppl._cli.chat import ChatEncoder
from jppl._cli.inputs import Inputs, Item
from jppl._reports.protocol import Protocol

if TYPE_CHECKING:
    from jppl.models import Model

_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 2**10, 2**14  # For each device.
_TOKENIZER_BATCH_CHARACTERS, _TOKENIZER_BATCH_ITEMS = 2**18, 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE",
            help="Text or JSON lines, compressed or not; directories; or - for standard input.",
        ),
    ]
    model: Annotated[
        str, Option(metavar="NAME", help="A directory, or a name on the Hugging Face hub.")
    ] = "distilbert/distilgpt2"
    field: Annotated[
        str | None, Option(metavar="KEY", help="The key of each JSON line's text. Default: text.")
    ] = None
    group_field: Annotated[
        str | None, Option(metavar="KEY", help="The key of each line's group, or list of groups.")
    ] = None
    chat: Annotated[
        bool, Option("--chat", help="Score the assistant's turns of each line's 'messages'.")
    ] = False
    window: Annotated[
        int | None, Option(metavar="N", help="Tokens of context. Default: the model's maximum.")
    ] = None
    stride: Annotated[
        int | None, Option(metavar="N", help="New tokens in each later window. Default: the most.")
    ] = None
    bos: Annotated[
        str | None,
        Option(
            metavar="TOKEN", help="Precedes each document. Default: the tokenizer's BOS or EOS."
        ),
    ] = None
    repeat_bos: Annotated[
        bool, Option(help="Start every window with the BOS. lm-eval does not.")
    ] = True
    pack: Annotated[bool, Option(help="Put several documents in a row.")] = True
    batch_size: Annotated[
        int | None, Option(metavar="N", min=1, help="Rows in a call. Default: to suit the device.")
    ] = None
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(help="Default: float32 on a CPU, and bfloat16 on an accelerator."),
    ] = None
    implementation: Annotated[
        Literal["xla", "mosaic_gpu"] | None,
        Option(help="How the output layer is computed. Default: automatic."),
    ] = None

    def open_inputs(self) -> Inputs:
        return Inputs(self.files, self.field, self.chat, self.group_field)

    def check_output(self, option: str, path: Path) -> None:
        if any(path.resolve().is_relative_to(source.resolve()) for source in self.files):
            raise ValueError(f"{option} is {path}, which is among the inputs")
        if not path.parent.is_dir():
            raise ValueError(f"{option} is {path}, whose directory does not exist")

    def load_model(self, name: str) -> "Model":
        from jppl import models  # `jppl report` and `--help` do not need it.

        model = models.load(name, self.dtype)
        if self.window is not None and not 0 < self.window <= model.window:
            raise ValueError(f"--window is {self.window}; expected 1 to {model.window} for {name}")
        if mesh := _make_mesh():
            model = model._replace(params=jax.device_put(model.params, NamedSharding(mesh, P())))
        return model

    def get_pair(self, model: "Model") -> tuple[Any, Any]:
        """`(apply, params)`."""

        def apply(*args: Any, **kwargs: Any) -> Any:
            head: Any = model.apply(*args, **kwargs)
            return dataclasses.replace(head, implementation=self.implementation)

        return apply if self.implementation else model.apply, model.params

    def get_protocol(self, model: "Model") -> Protocol:
        bos_id = None if self.chat else model.bos_id  # A chat's template supplies any BOS.
        if self.bos is not None:
            if self.chat:
                raise ValueError("--bos and --chat exclude each other: the template adds any BOS")
            if (bos_id := model.tokenizer.get_vocab().get(self.bos)) is None:
                tokens = model.tokenizer.all_special_tokens
                raise ValueError(f"--bos is {self.bos!r}; expected one token, such as {tokens[:4]}")
        return Protocol.create(self.window or model.window, self.stride, bos_id, self.repeat_bos)

    def encode_documents(self, items: Iterable[Item], model: "Model") -> Iterator[Document]:
        if self.chat:
            return map(ChatEncoder(model.tokenizer).encode, items)
        return (
            Document(tokens, item.content, item.group, id=item.id)
            for batch in _batch_items(items)
            for item, tokens in zip(
                batch, model.encode_batch([x.content for x in batch]), strict=True
            )
        )

    def plan_run(
        self, documents: Iterator[Document], count: int | None, protocol: Protocol
    ) -> dict[str, Any]:
        """The arguments of `jppl.evaluate` other than the model."""
        is_cpu, device_count = jax.default_backend() == "cpu", jax.local_device_count()
        width = _CPU_BATCH_TOKENS if is_cpu else _ACCELERATOR_BATCH_TOKENS
        row_count, widths, leading = device_count * max(width // protocol.window, 1), None, []
        if self.pack:
            # The models' attention skips other documents, so one long row on each device is cheap.
            # Rows are narrower for a small corpus, and wider only for a window that needs it.
            row_count, token_count = self.batch_size or device_count, 0
            width = min(width, protocol.window) if self.batch_size else width
            for document in documents:
                leading.append(document)
                if (token_count := token_count + len(document.tokens) + 1) > width * row_count:
                    break
            width = min(width, 1 << (token_count // row_count).bit_length())
            doubled = (width << i for i in range(protocol.window.bit_length()))
            widths = [*(x for x in doubled if x < protocol.window), max(width, protocol.window)]
        return dataclasses.asdict(protocol) | {
            "documents": _Counted(itertools.chain(leading, documents), count or 0),
            "batch_size": self.batch_size or row_count,
            "pack": self.pack,
            "widths": widths,
            "mesh": _make_mesh(),
            "check_causal": False,  # The tests check these models.
        }


@dataclasses.dataclass
class _Counted:
    """An iterable whose length lets the progress bar estimate a total."""

    documents: Iterator[Document]
    count: int

    def __iter__(self) -> Iterator[Document]:
        return self.documents

    def __length_hint__(self) -> int:
        return self.count


def _make_mesh() -> Mesh | None:
    devices = jax.local_devices()
    return Mesh(devices, ("data",), (AxisType.Auto,)) if len(devices) > 1 else None


def _batch_items(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item.content)
        if size >= _TOKENIZER_BATCH_CHARACTERS or len(batch) == _TOKENIZER_BATCH_ITEMS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
