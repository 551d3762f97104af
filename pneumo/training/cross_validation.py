"""A run with `folds=K`. The data is loaded once, and each fold goes through the same stages as a single run."""

import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import Config
from pneumo.data.io.decode import DecodedImage
from pneumo.data.splits import NO_FOLD, OUT_OF_FOLD
from pneumo.evaluation.folds import pool_folds
from pneumo.evaluation.metrics import compute_metrics
from pneumo.evaluation.predict import predict_splits
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo
from pneumo.inference.loading import build_predictor
from pneumo.inference.outputs import ModelOutputs
from pneumo.inference.predictor import Predictor
from pneumo.inference.reference_outputs import check_reference_outputs
from pneumo.reporting.run_report import render_report
from pneumo.training.calibration import (
    calibrate_classifier,
    calibrate_model,
    describe_uncalibrated_findings,
    fit_logit_scaling,
)
from pneumo.training.context import RunState, create_context
from pneumo.training.dataset import build_datamodule
from pneumo.training.estimators import check_autoencoder_leakage
from pneumo.training.fit import fit_model
from pneumo.training.loggers import open_loggers
from pneumo.training.metadata import build_metadata, check_same_data, merge_fold_metadata
from pneumo.training.ood_detector import make_perturbed_images
from pneumo.training.reproducibility import load_original_checkpoint
from pneumo.training.results import describe_run, log_split, save_inputs, save_results
from pneumo.training.run_config import extend_epochs
from pneumo.training.run_lock import Sweep
from pneumo.training.train import train
from pneumo.training.trainer import validate_trainer_config

log = logging.getLogger(__name__)


def cross_validate(directory: RunDirectory, config: Config, sweep: Sweep | None = None) -> float:
    """Start or resume the cross-validation in `directory`. Return the objective on the folds' validation sets."""
    run = CrossValidation(directory, config, sweep)
    for fold in run.folds:
        run.fit(fold)
    return run.evaluate()


class CrossValidation:
    """The constructor loads the data and writes split.csv. Each fold may then be fitted by another process."""

    def __init__(self, directory: RunDirectory, config: Config, sweep: Sweep | None = None) -> None:
        validate_trainer_config(config)
        self.directory = directory
        self.folds = range(config.folds or 0)
        self.context = create_context(directory, config, sweep)

        resume_checkpoint = next(filter(None, map(self._load_last_checkpoint, self.folds)), None)
        original = None if resume_checkpoint else load_original_checkpoint(directory, config)
        self.data = build_datamodule(config, directory, self.context.init_model, resume_checkpoint or original)
        check_same_data(self.data.samples, original)
        if config.features and config.features.run:  # no fold's split contains the data's test set
            check_autoencoder_leakage(load_checkpoint(Path(config.features.run)), self.data.samples)
        self.fold_data = [self.data.select_fold(fold) for fold in self.folds]
        if resume_checkpoint is not None:
            check_reference_outputs(resume_checkpoint, directory.path)
            for fold in self.folds:  # before anything is written
                check_same_data(self.fold_data[fold].samples, self._load_last_checkpoint(fold))
        self.config = extend_epochs(config, min(len(data.samples.rows("train")) for data in self.fold_data))
        self.warnings = self._log_folds()
        save_inputs(directory, self.config, self.data.samples)
        self.loading_seconds = time.monotonic() - self.context.start_time

    @property
    def all_fitted(self) -> bool:
        return all(self.directory.get_fold_directory(fold).fitted.exists() for fold in self.folds)

    def fit(self, fold: int) -> None:
        """Fit or resume one fold. This does nothing if the fold is finished."""
        directory, resume_checkpoint = self.directory.get_fold_directory(fold), self._load_last_checkpoint(fold)
        log.info(f"Fold {fold}")
        run = self._create_fold_state(fold, resume_checkpoint)
        log_split(run.data.samples, run.metadata)
        with open_loggers(self.config, directory, self.context.sweep) as loggers:
            checkpoint = fit_model(replace(run, loggers=loggers), resume_checkpoint, train)
        if checkpoint is not None and not directory.last.exists():  # it was not trained in epochs
            checkpoint.save(directory.last)
        directory.fitted.touch()

    def evaluate(self) -> float:
        """Calibrate and test each fold, build their ensemble, and write the report. Return the objective."""
        config, context, samples = self.config, self.context, self.data.samples
        seconds, history = 0.0, []
        for fold in self.folds:
            contents = load_checkpoint(self.directory.get_fold_directory(fold).last).contents
            seconds += contents["seconds"]
            history += [row | {"fold": fold} for row in contents.get("history", [])]
        start_time = time.monotonic() - seconds - self.loading_seconds

        perturbed = make_perturbed_images(config, [data.samples for data in self.fold_data])
        members, val_scores, fold_predictions = zip(
            *(self._evaluate_fold(fold, perturbed) for fold in self.folds), strict=True
        )
        val_rows = [data.samples.rows("val") for data in self.fold_data]
        ensemble = self._build_ensemble(list(members), pd.concat(val_rows), np.concatenate(val_scores))
        info = replace(
            describe_run(self.directory, ensemble, samples, self.warnings),
            history=history,
            min_fold_positives=min(rows.group[rows.target > 0].nunique() for rows in val_rows),
        )

        # The test images are scored only now, when nothing is left to fit.
        test_predictions = None
        if config.test and not samples.rows("test").empty:
            test_predictions = self._predict(ensemble, {"test": samples.rows("test")}, info)
        predictions = pool_folds(fold_predictions, test_predictions, samples, info, config.report.images)
        metrics = compute_metrics(predictions)
        report = render_report(metrics, predictions)
        with open_loggers(config, self.directory, context.sweep) as loggers:
            run = RunState(context, self.directory, ensemble.metadata, self.data, loggers, start_time)
            save_results(run, ensemble, metrics, predictions, report)
        return metrics.objective

    def _evaluate_fold(
        self, fold: int, perturbed: dict[int, DecodedImage]
    ) -> tuple[Checkpoint, np.ndarray, ClassifierPredictions]:
        """Return the fold as an ensemble member, its scaled validation scores, and its predictions."""
        best = load_checkpoint(self.directory.get_fold_directory(fold).best)
        run = self._create_fold_state(fold, best)
        samples = run.data.samples
        model, outputs = calibrate_model(run.metadata, best, samples, perturbed, self.context.device)
        run.save(Checkpoint(model.metadata, best.contents), run.directory.best)

        # With many folds the validation sets overlap. Each reports only its next fold, so that an image counts once.
        val = samples.rows("val")
        is_reported = (val.fold == (fold + 1) % len(self.folds)).to_numpy()
        splits = {"val": val[is_reported], OUT_OF_FOLD: samples.rows("test")}
        predictions = self._predict(model, splits, RunInfo(), outputs.select(np.flatnonzero(is_reported)))

        scale, shifts = fit_logit_scaling(model.metadata, val, outputs.scores)
        member = Checkpoint(model.metadata, {**best.get_model_state(), "scale": scale, "shifts": shifts})
        return member, outputs.scores * np.array(scale, outputs.scores.dtype) + np.array(shifts), predictions

    def _build_ensemble(self, members: list[Checkpoint], val_rows: pd.DataFrame, val_scores: np.ndarray) -> Predictor:
        """Give the folds one calibration and one threshold, from the scaled scores of all their validation sets."""
        fold_metadata = [member.metadata for member in members]
        metadata = merge_fold_metadata(fold_metadata, self.data.samples, self.context.init_model)
        is_first = ~val_rows.index.duplicated()
        metadata = calibrate_classifier(metadata, val_rows[is_first], val_scores[is_first])
        contents = {"folds": [member.contents for member in members]}
        if self.config.recalibrates:  # every fold has the init model's weights
            contents = members[0].get_model_state()
        return build_predictor(Checkpoint(metadata, contents), self.context.device)

    def _predict(
        self, model: Predictor, splits: dict[str, pd.DataFrame], info: RunInfo, val_outputs: ModelOutputs | None = None
    ) -> ClassifierPredictions:
        is_fold = OUT_OF_FOLD in splits
        predictions = predict_splits(
            model,
            self.data.samples,
            splits,
            info,
            outputs={"val": val_outputs} if val_outputs else None,
            draw_examples=self.config.report.images and not is_fold,
            lung_model=self.context.lung_model,
            init_model=self.context.init_model,
            fold_count=len(self.folds) if is_fold else 1,
        )
        assert isinstance(predictions, ClassifierPredictions)
        return predictions

    def _log_folds(self) -> list[str]:
        """Log the sizes and the warnings of the data. Return the warnings that the cross-validation adds."""
        samples = self.data.samples
        warnings = describe_uncalibrated_findings(
            samples.findings, [data.samples.rows("val") for data in self.fold_data]
        )
        pooled, test = samples.table[samples.table.split != "test"], samples.rows("test")
        if untested_count := int((pooled.fold == NO_FOLD).sum()):
            warnings.append(f"The init model has seen {untested_count} images or their patients: no fold tests them.")
        held_out = f", and {len(test)} test images apart" if len(test) else ""
        log.info(f"{len(pooled) - untested_count} images in {len(self.folds)} folds{held_out}")
        if test.empty and not self.config.test:
            log.warning("test=false has no effect here, as the data has no test set, and the folds are always scored")
        for warning in [*samples.warnings, *warnings]:
            log.warning(warning)
        return warnings

    def _load_last_checkpoint(self, fold: int) -> Checkpoint | None:
        path = self.directory.get_fold_directory(fold).last
        return load_checkpoint(path) if path.exists() else None

    def _create_fold_state(self, fold: int, checkpoint: Checkpoint | None) -> RunState:
        context, data, directory = self.context, self.fold_data[fold], self.directory.get_fold_directory(fold)
        start_time = time.monotonic() - (checkpoint.contents["seconds"] if checkpoint else 0)
        detector = checkpoint.metadata.ood_detector if checkpoint else None
        metadata = build_metadata(
            self.config, data.samples, context.environment, context.init_model, checkpoint, detector
        )
        directory.path.mkdir(parents=True, exist_ok=True)
        return RunState(context, directory, metadata, data, [], start_time)
