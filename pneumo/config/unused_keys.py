"""Find the config keys that a run does not read."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from pneumo.config.instantiate import has_parameter, locate
from pneumo.config.keys import JsonDict, get_policy_keys, get_set_values, is_under
from pneumo.config.schema import CLASSIFIER, NETWORK, SEGMENTER, Config
from pneumo.utils.errors import PneumoError

log = logging.getLogger(__name__)

# A script may set these keys for every model and data set, so an unused one is only a warning.
WARNING_ONLY_KEYS = ("trainer", "data.batch_size", "data.download", "optim.balance_classes")
# The kernels that read each parameter of an SVM.
SVM_KERNELS = {"degree": {"poly"}, "coef0": {"poly", "sigmoid"}, "gamma": {"rbf", "poly", "sigmoid"}}


class Rule(NamedTuple):
    """If `condition` is truthy, the run reads nothing under `keys` except `exceptions`."""

    condition: object
    keys: Sequence[str]
    reason: str
    exceptions: Sequence[str] = ()


def check_all_used(config: Config, overridden_keys: set[str], is_sweep: bool) -> None:
    """Reject overrides that would have no effect.

    Args:
        config: The validated config.
        overridden_keys: The keys and config groups that the command sets.
        is_sweep: Only warn, because another job of the sweep may read the key.
    """
    rules = _select_rules(config)
    for key in sorted(overridden_keys):
        if reason := _find_unused_reason(key, rules):
            if not is_sweep and not is_under(key, WARNING_ONLY_KEYS):
                raise PneumoError(f"{key} would have no effect, as {reason}: remove the override")
            log.warning(f"{key} has no effect here, as {reason}")


def select_used_config(config: Config) -> JsonDict:
    """Return the flat keys and values of `config` that its run reads."""
    rules = _select_rules(config)
    return {key: value for key, value in get_set_values(config).items() if not _find_unused_reason(key, rules)}


def _find_unused_reason(key: str, rules: list[Rule]) -> str | None:
    return next(
        (rule.reason for rule in rules if is_under(key, rule.keys) and not is_under(key, rule.exceptions)), None
    )


def _select_rules(config: Config) -> list[Rule]:
    """Return the rules that apply to `config`, the most general first."""
    rules = [*_list_task_rules(config), *_list_network_rules(config), *_list_classical_rules(config)]
    return [rule for rule in rules if rule.condition]


def _list_task_rules(config: Config) -> list[Rule]:
    task, data = config.model.task, config.data
    model_reason, recalibration_reason = f"this is model={config.model.name}", "trainer.max_epochs=0 trains nothing"
    training_keys = [*get_policy_keys(NETWORK), "model.standardise", "model.flip_average"]
    # optim.balance_classes also selects the samples on which a classical model is fitted.
    classical_keys = ["optim.balance_classes"]
    if config.trains_network:
        classical_keys += ["trainer", "default_epochs", "callbacks"]
    autoencoder_hint = " (its autoencoder reads features.training)" if config.trains_network else ""
    return [
        Rule(config.recalibrates, training_keys, recalibration_reason, exceptions=["trainer"]),
        Rule(config.recalibrates, ["trainer.min_samples"], recalibration_reason),
        # In a recalibration, every image outside the test set is a validation image.
        Rule(config.recalibrates and task != "reconstruct", ["data.fold", "data.train_share"], recalibration_reason),
        Rule(
            task == "classical" and not config.recalibrates,
            training_keys,
            model_reason + autoencoder_hint,
            exceptions=classical_keys,
        ),
        Rule(task != "classical", ["features"], model_reason),
        Rule(task in ("segment", "reconstruct"), get_policy_keys(CLASSIFIER), model_reason),
        Rule(task == "reconstruct", ["augment", "threshold"], model_reason),
        Rule(task != "segment", get_policy_keys(SEGMENTER), model_reason),
        Rule(task == "segment" and isinstance(config.threshold, str), ["threshold"], model_reason),  # reads a number
        Rule(not data.findings, ["finding_threshold"], "data.findings is not set"),
        Rule(not config.targets_sensitivity, ["target_sensitivity"], f"threshold={config.threshold}"),
        Rule(data.split == "random_images", ["test", "data.test_share"], "data.split=random_images has no test set"),
        Rule(not config.calibrate, ["prevalence"], "calibrate=false keeps the model's own probabilities"),
        Rule(data.test_site, ["data.test_share"], "data.test_site is the test set"),
        Rule(config.folds, ["data.test_share", "data.fold"], "every patient is tested in one of the folds"),
        Rule(data.root or data.demo or data.source.target, ["data.download"], "the data has another source"),
    ]


def _list_network_rules(config: Config) -> list[Rule]:
    network, optim = config.model.network, config.optim
    arguments = network.arguments if network and str(network.target).startswith("pneumo.") else {}
    is_frozen, frozen_reason = arguments.get("frozen"), "model.network.frozen=true trains only the last layer"
    ignores_weight_decay = optim.target and not has_parameter(locate(optim.target, "optim"), "weight_decay")
    scheduler_keys = ["optim.scheduler.interval", "optim.scheduler.monitor"]
    return [
        Rule(is_frozen, ["optim.layer_decay"], frozen_reason),
        Rule(is_frozen and arguments.get("frozen_stages"), ["model.network.frozen_stages"], frozen_reason),
        Rule(arguments and config.init, ["model.network.pretrained"], "the weights come from init"),
        Rule(optim.target, ["optim.name"], "optim._target_ selects the optimizer"),
        Rule(ignores_weight_decay and optim.weight_decay, ["optim.weight_decay"], f"{optim.target} does not take it"),
        Rule(optim.scheduler.target, ["optim.schedule"], "optim.scheduler._target_ selects the scheduler"),
        Rule(not optim.scheduler.target, scheduler_keys, "optim.scheduler._target_ is not set"),
        Rule(config.default_epochs is None, ["default_epochs"], "trainer.max_epochs is set"),
        Rule(
            config.trainer.max_epochs == 1 and config.data.early_size,
            ["data.early_size"],
            "the only epoch is the last one, which runs at data.size",
        ),
        Rule(config.debug.overfit, ["augment"], "debug=overfit does not augment"),
    ]


def _list_classical_rules(config: Config) -> list[Rule]:
    features = config.features
    if features is None:
        return []
    rules = [
        Rule(features.name != "pca", ["features.components"], f"features={features.name} has no components"),
        Rule(
            features.name != "autoencoder",
            ["features.run", "features.training"],
            f"features={features.name} has no autoencoder",
        ),
        Rule(features.run, ["features.training"], "the autoencoder of features.run is trained already"),
        Rule(features.size != config.data.size, ["features.size"], f"data.size={config.data.size} overrides it"),
    ]
    kernel = (config.model.params or {}).get("kernel")
    if config.model.estimator == "svm" and kernel:
        kernels = set(map(str, kernel)) if isinstance(kernel, list) else {str(kernel)}
        reason = f"the kernel is {' or '.join(sorted(kernels))}"
        rules += [Rule(not kernels & valid, [f"model.params.{name}"], reason) for name, valid in SVM_KERNELS.items()]
    return rules
