"""Loads each model's tokenizer and chat template in a gateway."""

from collections.abc import Sequence

from replica.model_config.spec import ModelSpec
from serve_app.api.renderer import Renderer
from serve_app.models.sharing import ExtraModel, all_names
from serve_app.models.start_failure import log_failure, reason_of
from serve_app.models.unavailable import UnavailableModel


def make_renderers(
    main: ModelSpec, extras: Sequence[ExtraModel]
) -> tuple[list[Renderer], list[UnavailableModel]]:
    """The main model's is first, and only its failure is raised."""
    renderers, unavailable = [Renderer(main)], []
    for model in extras:
        if isinstance(model, UnavailableModel):
            unavailable.append(model)
            continue
        try:
            renderers.append(Renderer(model))
        except Exception as error:
            unavailable.append(UnavailableModel(all_names(model), reason_of(error)))
    for model in unavailable:
        log_failure(model.names[0], model.reason)
    return renderers, unavailable
