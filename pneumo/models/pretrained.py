"""Any timm network as a classifier, and the download of its pretrained weights."""

# timm is imported where it is used: it is slow to import, and most other models do not need it.
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any, Self

from pydantic import NonNegativeInt, validate_call
from torch import Tensor, nn

from pneumo.config.keys import JsonDict
from pneumo.config.schema import Count
from pneumo.models.layers import normalize_locally
from pneumo.utils.errors import PneumoError

# The mean and standard deviation of ImageNet in [0, 1], to which a standardized radiograph is scaled.
IMAGENET_MEAN, IMAGENET_STD = 0.449, 0.226
RETRY_DELAYS = (1, 4)  # seconds before each retry of a failed download
# timm options that name files or downloads, which a network with stored weights does not need.
DOWNLOAD_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir")
DEFAULT_FILENAME = "pytorch_model.bin"
SAFETENSORS_FILENAMES = {
    DEFAULT_FILENAME: "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


@contextmanager
def convert_timm_errors(name: str) -> Iterator[None]:
    """Raise a one-line `PneumoError` if a download for the network `name` fails."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("huggingface_hub", "httpx2"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)  # they log each request and each retry
    try:
        yield
    except (TypeError, ValueError, AssertionError):  # invalid arguments, which the caller reports
        raise
    except Exception as error:  # the hub's HTTP client and safetensors have separate error classes
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = "" if ":" in name else " (model.network.pretrained=false needs no download)"
        raise PneumoError(f"cannot get '{name}'{hint}: {reason}") from None
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def fetch_repository(name: str, pretrained: bool) -> JsonDict:
    """Return the architecture and the arguments in the config.json of `name`, such as hf-hub:OWNER/MODEL.

    A run's config stores the result in `model.network.repositories`, so that building the network makes no request.
    With `pretrained`, the weights are downloaded too, so that both files are of one revision.
    """
    from timm.models import parse_model_name, resolve_model_input_args

    try:
        with convert_timm_errors(name):
            is_local = parse_model_name(name)[0] == "local-dir"
            resolve = partial(resolve_model_input_args, name)
            arguments = resolve() if is_local else _retry_download(resolve)
            if pretrained:
                fetch_weights(arguments["model_name"], arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise PneumoError(f"cannot get '{name}': {' '.join(str(error).split())}") from None
    # With source="hf-hub", timm would ignore the file that `fetch_weights` selects.
    omitted_keys = ("label_names", "label_descriptions", "description", "notes", *([] if is_local else ["source"]))
    repository = {
        "name": name,
        "architecture": arguments["model_name"],
        "model_args": arguments.get("pretrained_model_args", {}),
        "pretrained_cfg": {key: value for key, value in arguments["pretrained_cfg"].items() if key not in omitted_keys},
    }
    return json.loads(json.dumps(repository))  # converts tuples to lists, as in a stored config


def resolve_network(name: str, repositories: list[JsonDict] | None) -> tuple[str, JsonDict]:
    """Return the model name and the keyword arguments with which `timm.create_model` builds `name` without a request.

    Args:
        name: A name in timm's registry, or that of one of `repositories`.
        repositories: Results of `fetch_repository`. They may come from a checkpoint.
    """
    import timm

    architecture, options = name, {}
    for repository in repositories or []:
        if repository.get("name") == name:
            architecture = str(repository.get("architecture"))
            omitted_keys = (*DOWNLOAD_OPTIONS, "in_chans", "num_classes")
            model_args = dict(repository.get("model_args", {}))
            options = {key: value for key, value in model_args.items() if not key.startswith(omitted_keys)}
            options |= {
                "pretrained_cfg": dict(repository.get("pretrained_cfg", {})),
                "pretrained_model_args": model_args,
            }
    if ":" in architecture or not timm.is_model(architecture):  # a prefix such as hf-hub: would fetch a config
        hint = "use a name of timm.list_models(), or hf-hub:OWNER/MODEL"
        raise PneumoError(f"timm has no network '{architecture}': {hint}")
    return architecture, options


def _get_pretrained_config(architecture: str, options: JsonDict) -> Any:
    """Return timm's `PretrainedCfg` for the results of `resolve_network`, or None if there is none."""
    from timm.models import PretrainedCfg, get_pretrained_cfg

    return PretrainedCfg(**options["pretrained_cfg"]) if options else get_pretrained_cfg(architecture)


def get_head_layers(backbone: Any) -> tuple[nn.Module, ...]:
    """Return the output layers of the timm `backbone`. Distilled networks have two."""
    head = backbone.get_classifier()
    return head if isinstance(head, tuple) else (head,)


def compute_input_scaling(name: str, standardised: bool, repositories: list[JsonDict] | None) -> tuple[float, float]:
    """Return the scale and shift to the pretraining statistics of `name`, from `standardised` or [0, 1] images."""
    pretrained_config = _get_pretrained_config(*resolve_network(name, repositories))
    mean, std = (
        (fmean(pretrained_config.mean), fmean(pretrained_config.std))
        if pretrained_config
        else (IMAGENET_MEAN, IMAGENET_STD)
    )
    if standardised:
        return IMAGENET_STD / std, (IMAGENET_MEAN - mean) / std
    return 1 / std, -mean / std


class TimmNetwork(nn.Module):
    """A timm network with one input channel. conf/model/timm.yaml documents the arguments."""

    @validate_call
    def __init__(
        self,
        size: int,
        name: str,
        pretrained: bool = True,
        frozen: bool = False,
        frozen_stages: NonNegativeInt = 0,
        depth: Count | None = None,
        options: dict[str, Any] | None = None,
        match_statistics: bool = True,
        standardised: bool = False,
        outputs: int = 1,
        *,
        local_normalisation: bool = False,
        repositories: list[JsonDict] | None = None,
    ) -> None:
        super().__init__()
        if local_normalisation and not standardised:
            raise PneumoError("model.standardise=false needs model.network.local_normalisation=false too")
        self.local_normalisation = local_normalisation
        self.full_depth: int | None = None
        options = {"in_chans": 1, "num_classes": outputs, **(options or {})}
        self.backbone: Any = _create_backbone(name, size, pretrained, options, repositories)
        if depth is not None:
            self.full_depth = _get_full_depth(self.backbone)
            _truncate_backbone(self.backbone, depth, outputs)
        self.frozen_layers = [self.backbone] if frozen else _get_first_stages(self.backbone, frozen_stages)
        self.input_scale, self.input_shift = (
            compute_input_scaling(name, standardised, repositories) if match_statistics else (1.0, 0.0)
        )
        for layer in self.frozen_layers:
            layer.requires_grad_(False)
        for layer in get_head_layers(self.backbone):
            layer.requires_grad_(True)
            if pretrained and isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.weight)  # a random head would send noise into the pretrained layers
        self._add_layers(name)

    def _add_layers(self, name: str) -> None:
        """Add a subclass's layers. Overriding `__init__` would hide the signature that validates configs."""

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(self.normalize_input(images))

    def normalize_input(self, images: Tensor) -> Tensor:
        """Convert `images` to the input range of the backbone."""
        if self.local_normalisation:
            images = normalize_locally(images)
        return images * self.input_scale + self.input_shift

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.frozen_layers:
            layer.eval()  # batch-norm statistics are frozen too
        return self


def _create_backbone(
    name: str, size: int, pretrained: bool, options: JsonDict, repositories: list[JsonDict] | None
) -> nn.Module:
    import timm

    architecture, repository_options = resolve_network(name, repositories)
    options = repository_options | options
    with convert_timm_errors(name):
        pretrained_config = _get_pretrained_config(architecture, repository_options)
        if pretrained_config is not None and pretrained_config.fixed_input_size:
            options["img_size"] = size
        if pretrained:
            options["pretrained_cfg_overlay"] = fetch_weights(architecture, options)
        return timm.create_model(architecture, pretrained=pretrained, **options)


def _get_full_depth(backbone: Any) -> int:
    from timm.models.resnet import ResNet
    from timm.models.vision_transformer import VisionTransformer

    if isinstance(backbone, VisionTransformer):
        return len(backbone.blocks)
    if isinstance(backbone, ResNet):
        return len(backbone.feature_info) - 1  # the first is the stem
    raise PneumoError("model.network.depth is for Vision Transformers and ResNets")


def _truncate_backbone(backbone: Any, depth: int, outputs: int) -> None:
    from timm.models.vision_transformer import VisionTransformer

    if isinstance(backbone, VisionTransformer):
        backbone.blocks = backbone.blocks[:depth]
    else:
        for stage in backbone.feature_info[depth + 1 :]:
            setattr(backbone, str(stage["module"]), nn.Identity())
        backbone.feature_info = backbone.feature_info[: depth + 1]
        backbone.num_features = backbone.feature_info[-1]["num_chs"]
        backbone.reset_classifier(outputs)


def _get_first_stages(backbone: Any, count: int) -> list[nn.Module]:
    """Return the layers of timm's first `count` stages. A ResNet's first stage is its stem."""
    stages = list(getattr(backbone, "feature_info", []))
    if count > len(stages):
        raise PneumoError(f"model.network.frozen_stages must be at most {len(stages)} for this network, not {count}")
    if not count:
        return []
    layers, last = list(backbone.named_modules()), stages[count - 1]["module"]
    last_stage_indices = [index for index, (name, _) in enumerate(layers) if f"{name}.".startswith(f"{last}.")]
    if not last_stage_indices:
        raise PneumoError("timm does not define this network's stage boundaries: omit model.network.frozen_stages")
    # Exclude the containers that also hold later stages.
    return [layer for name, layer in layers[1 : last_stage_indices[-1] + 1] if not last.startswith(f"{name}.")]


def fetch_weights(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Make sure that a network's weights are cached. Unlike timm, make no request when they already are.

    Args:
        name: The timm model name, with or without its pretrained tag.
        options: The keyword arguments for `timm.create_model`, which may override the source or `cache_dir`.

    Returns:
        The `pretrained_cfg_overlay` with which `timm.create_model` reads the cached file.
    """
    from timm.models import get_deprecated_models, resolve_pretrained_cfg, split_model_name_tag
    from timm.models._hub import download_cached_file

    overlay, cache_directory = options.get("pretrained_cfg_overlay") or {}, options.get("cache_dir")
    architecture, tag = split_model_name_tag(get_deprecated_models().get(name) or name)
    source = resolve_pretrained_cfg(architecture, options.get("pretrained_cfg") or tag, dict(overlay))
    if source.file:
        return overlay
    if source.hf_hub_id:
        path = _fetch_hub_file(source.hf_hub_id, source.hf_hub_filename or DEFAULT_FILENAME, cache_directory)
        return {**overlay, "file": path, "custom_load": source.custom_load == "hf"}
    if source.url:  # timm finds this file in PyTorch's cache without a request
        _retry_download(partial(download_cached_file, source.url, cache_dir=cache_directory))
    return overlay


def _fetch_hub_file(hub_id: str, filename: str, cache_directory: str | None) -> str:
    """Return the cached path of `filename`, or of its safetensors equivalent, which timm prefers too."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    repository, _, revision = hub_id.partition("@")
    location: dict[str, Any] = {"revision": revision or None, "cache_dir": cache_directory}
    preferred_filename = SAFETENSORS_FILENAMES.get(filename, filename.replace(".bin", ".safetensors"))
    for candidate in (preferred_filename, filename):
        if isinstance(path := try_to_load_from_cache(repository, candidate, **location), str):
            return path
    try:
        return _retry_download(partial(hf_hub_download, repository, preferred_filename, **location))
    except RemoteEntryNotFoundError:
        return _retry_download(partial(hf_hub_download, repository, filename, **location))


def _retry_download(download: Callable[[], Any]) -> Any:
    """Call `download` again after each of `RETRY_DELAYS`, unless its failure is permanent."""
    from huggingface_hub import is_offline_mode
    from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

    for delay in RETRY_DELAYS:
        try:
            return download()
        except Exception as error:  # the HTTP clients and the socket layer share no base class
            if is_offline_mode() or isinstance(error, RemoteEntryNotFoundError | RepositoryNotFoundError):
                raise
        time.sleep(delay)
    return download()
