"""Reading and writing checkpoints. docs/architecture.md describes the format."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pneumo.checkpoints import builtin
from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.checkpoints.migrations import FORMAT, migrate_checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import write_atomically


@dataclass(frozen=True)
class Checkpoint:
    metadata: ModelMetadata
    contents: dict[str, Any]

    @property
    def folds(self) -> list["Checkpoint"]:
        """The members of a cross-validation's ensemble. Empty for a single model."""
        return [Checkpoint(self.metadata, contents) for contents in self.contents.get("folds", [])]

    def get_model_state(self) -> dict[str, Any]:
        """Return the entries that prediction needs, without the training state."""
        return {
            key: self.contents[key] for key in ("state_dict", "pipeline", "encoder", "folds") if key in self.contents
        }

    def get_weights(self, prefix: str = "model.") -> dict[str, torch.Tensor]:
        """Return the weights under `prefix`. Folds, which share their initialization, are averaged for fine-tuning."""
        if self.folds:
            by_fold = [fold.get_weights(prefix) for fold in self.folds]
            return {key: _average_tensors([weights[key] for weights in by_fold]) for key in by_fold[0]}
        state = self.contents["state_dict"]
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    def save(self, path: Path) -> None:
        with write_atomically(path) as partial, partial.open("wb") as file:
            try:
                torch.save({**self.contents, "metadata": self.metadata.model_dump(), "format": FORMAT}, file)
            except RuntimeError as error:  # torch's clean-up hides the OSError of a failed write
                raise error.__context__ or error from None


def _average_tensors(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Average in float64, so that weights that are equal in all folds stay exact."""
    return torch.stack(tensors).double().mean(0).to(tensors[0].dtype)


def load_checkpoint(path: Path) -> Checkpoint:
    """Load and migrate `path`: a checkpoint, `builtin`, or a run directory, whose best checkpoint is loaded."""
    path = builtin.resolve_model_path(path)
    if path.is_dir():
        if not RunDirectory(path).best.exists():
            hint = ": rename that directory, which shadows the shipped model" if str(path) == builtin.NAME else ""
            raise PneumoError(f"{path} is not a run directory with checkpoints/best.ckpt{hint}")
        path = RunDirectory(path).best
    if not path.is_file():
        raise PneumoError(f"there is no run or checkpoint {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not verify the checksums
                raise zipfile.BadZipFile
        contents = migrate_checkpoint(torch.load(path, map_location="cpu", weights_only=True), path)
        return Checkpoint(ModelMetadata.model_validate(contents.pop("metadata")), contents)
    except (PermissionError, PneumoError):
        raise
    except Exception as error:  # torch raises many kinds on a damaged file
        raise PneumoError(f"{path} is damaged, or is not a pneumo checkpoint") from error
