"""Reads and checks a model in a child process, so that the command keeps none of its imports."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import TypeVar

from replica.errors import SetupError
from replica.model_config.families import reading_needs_torch
from replica.model_config.files import ModelFiles
from replica.model_config.spec import ModelSpec, chosen_device, resolve
from replica.settings import Settings
from replica.text.warm_prompts import with_warm_prompts
from serve_app.cli.ray_cluster import STOP_SIGNALS
from serve_app.config import settings_by_model
from serve_app.models.sharing import ExtraModel, or_unavailable
from serve_app.without_torch import hide_torch

T = TypeVar("T")


def read_spec(settings: Settings) -> ModelSpec:
    """Resolve the settings for this machine's devices."""
    files, on_cpu = ModelFiles(settings.model, settings.revision), chosen_device(settings) == "cpu"
    if on_cpu and not reading_needs_torch(files.read_json("config.json")):
        hide_torch()
    spec = with_warm_prompts(resolve(settings, files))
    if on_cpu:
        return spec
    return replace(spec, settings=spec.settings.on_gpus(count_gpus(settings)))


def count_gpus(_: Settings) -> int:
    import torch

    from replica.worker.device import check_cuda

    check_cuda()
    return torch.cuda.device_count()


def read_spec_and_tool_format(settings: Settings) -> tuple[ModelSpec, str]:
    """This also finds what would keep a gateway from starting."""
    spec = read_spec(settings)
    from replica.text.template.chat_template import ChatTemplate
    from replica.text.tokenizer import Tokenizer

    template = ChatTemplate(Tokenizer(spec.files()), spec.settings.chat_template)
    return spec, template.formats.tool_format.name


@contextmanager
def reading_extras(settings: Settings) -> Iterator[Callable[[], list[ExtraModel]]]:
    """As `in_child`, for all of `extra_models`. Each has a child, since some must hide torch."""
    with ExitStack() as children:
        results = [
            (own, children.enter_context(in_child(read_spec, own)))
            for own in settings_by_model(settings)[1:]
        ]
        yield lambda: [or_unavailable(own, result) for own, result in results]


@contextmanager
def in_child(read: Callable[[Settings], T], settings: Settings) -> Iterator[Callable[[], T]]:
    """Start `read`, and give a function that waits for it. Leaving the block kills the child."""
    context = get_context("fork") if sys.platform == "linux" else get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(read, settings, theirs))
    with theirs:
        child.start()

    def result() -> T:
        try:
            answer: T | SetupError = ours.recv()
        except EOFError:
            raise SetupError("the process that reads the model's config has ended") from None
        if isinstance(answer, SetupError):
            raise answer
        return answer

    try:
        yield result
    finally:
        child.kill()
        child.join()
        ours.close()


def _answer(read: Callable[[Settings], object], settings: Settings, parent: Connection) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # the parent decides when this process ends
    try:
        parent.send(read(settings))
    except SetupError as error:
        parent.send(error)
