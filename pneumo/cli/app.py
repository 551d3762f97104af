"""The `pneumo` command. Each subcommand imports its implementation when it runs, so that --help is fast."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pneumo.cli.terminal import configure_terminal, exit_on_error
from pneumo.utils.errors import PneumoError, require_extra
from pneumo.utils.threads import limit_threads

if TYPE_CHECKING:
    from pneumo.config.schema import SourceConfig
    from pneumo.inference.predictor import Predictor

app = typer.Typer(
    help="Pneumonia detection on chest X-rays. For research, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich truncates option names at 80 columns
    pretty_exceptions_enable=False,
)

RunArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run directory, a checkpoint, or builtin for the bundled model.")
]
DataArgument = Annotated[
    list[Path],
    typer.Argument(metavar="DIR_OR_CSV...", help="Class directories, label table or MedMNIST file; one per site."),
]
OutputDirectoryOption = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The output directory.")]
DeviceOption = Annotated[Literal["auto", "cpu", "gpu", "mps"], typer.Option(help="The device for inference.")]
PositiveOption = Annotated[str | None, typer.Option(help="The positive class, if the class names are ambiguous.")]
PatternOption = Annotated[
    str | None, typer.Option(help="A regular expression over paths; its first group is the patient.")
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="How to read the data, as in training: columns.path=File, images=DIR, findings=all.",
    ),
]
ImagesOption = Annotated[bool, typer.Option(help="Show radiographs in the report.")]
TrustOption = Annotated[
    list[str] | None, typer.Option(metavar="MODULE", help="Let the run import this module, for a custom network.")
]
ThresholdOption = Annotated[
    float | None, typer.Option(metavar="P", help="The minimum probability of a positive prediction.")
]
PrevalenceOption = Annotated[
    float | None, typer.Option(metavar="P", help="The fraction of positives that the probabilities assume.")
]
FindingOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Of a multi-label model: the finding of the heatmaps, the summary, --threshold and --prevalence. "
        "The default is its first.",
    ),
]


@app.command()
def train() -> None:
    """Train a model. Takes Hydra overrides, as train.py does."""
    from pneumo.cli.hydra_app import main as run_hydra_app

    run_hydra_app(first_argument_index=2)


@app.command()
def predict(
    run: RunArgument,
    inputs: Annotated[list[Path], typer.Argument(metavar="FILE_OR_DIR...", help="Images, or directories of images.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The CSV to write. Without it, the results are printed.")
    ] = None,
    heatmaps: Annotated[Path | None, typer.Option(metavar="DIR", help="Write heatmaps here.")] = None,
    masks: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a U-Net's masks here.")] = None,
    embeddings: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Write a feature vector for each row of the results.")
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write an HTML report.")] = None,
    images: ImagesOption = True,
    finding: FindingOption = None,
    threshold: ThresholdOption = None,
    prevalence: PrevalenceOption = None,
    trust: TrustOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Score images with a trained model."""
    from pneumo.cli.predict import predict_files

    model = _load_model(run, device, trust, threshold, prevalence, finding)
    predict_files(model, inputs, output, heatmaps, masks, report, images, embeddings)


@app.command()
def serve(
    run: RunArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="An address other than loopback requires a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="PNEUMO_TOKEN", help="A secret that every request must include.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An additional accepted Host header, such as a proxy's.")
    ] = None,
    finding: FindingOption = None,
    threshold: ThresholdOption = None,
    prevalence: PrevalenceOption = None,
    trust: TrustOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Serve an upload page and POST /predict."""
    for module in ("fastapi", "uvicorn", "python_multipart"):
        require_extra(module, "serve")
    from pneumo.serve.middleware import AccessPolicy
    from pneumo.serve.server import serve_model

    access = AccessPolicy(host, token, allow_host or ())
    serve_model(_load_model(run, device, trust, threshold, prevalence, finding), access, port)


@app.command()
def evaluate(
    run: RunArgument,
    data: DataArgument,
    output: OutputDirectoryOption,
    split: Annotated[Literal["all", "train", "val", "test"], typer.Option(help="Evaluate only this split.")] = "all",
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Include images that the model was trained on.")
    ] = False,
    lungs: Annotated[Path | None, typer.Option(metavar="RUN", help="A U-Net run, for the lung checks.")] = None,
    finding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The finding of --threshold and --prevalence, if not the first.")
    ] = None,
    threshold: ThresholdOption = None,
    prevalence: PrevalenceOption = None,
    positive: PositiveOption = None,
    patient_pattern: PatternOption = None,
    overrides: OverridesOption = None,
    skip_unreadable: Annotated[bool, typer.Option("--skip-unreadable", help="Exclude unreadable files.")] = False,
    images: ImagesOption = True,
    trust: TrustOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Evaluate a trained model on another labeled data set."""
    from pneumo.analysis.evaluate import Selection, evaluate_model
    from pneumo.inference.loading import load_lung_predictor

    if finding is not None and threshold is None and prevalence is None:
        raise PneumoError("--finding needs --threshold or --prevalence: for one finding alone, use --set findings=NAME")
    selection = Selection(
        data, _parse_source_config(overrides, positive, patient_pattern), split, include_seen, skip_unreadable
    )
    model = _load_model(run, device, trust, threshold, prevalence, finding)
    lung_model = load_lung_predictor(lungs, device, trust or ()) if lungs else None
    evaluate_model(model, run, selection, output, lung_model, images, trust or ())


@app.command()
def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN_OR_SWEEP...", help="Runs, evaluations, or their parent directories.")
    ],
    output: OutputDirectoryOption,
    rank_by: Annotated[
        Literal["hard_auroc", "auroc", "f1"],
        typer.Option(help="The metric by which classifiers are ranked and compared."),
    ] = "hard_auroc",
    baseline: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Compare with this run's configuration instead of the best.")
    ] = None,
) -> None:
    """Compare runs, averaged over seeds and folds, and ranked by validation."""
    from pneumo.analysis.compare.command import compare_runs

    compare_runs(runs, output, rank_by, baseline)


@app.command()
def audit(
    data: DataArgument,
    output: OutputDirectoryOption,
    positive: PositiveOption = None,
    patient_pattern: PatternOption = None,
    overrides: OverridesOption = None,
    images: ImagesOption = True,
) -> None:
    """Find duplicates, leakage and shortcut features in a labeled data set."""
    from pneumo.analysis.audit.command import audit_data

    audit_data(data, _parse_source_config(overrides, positive, patient_pattern), output, images)


@app.command()
def export(
    run: RunArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    finding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The finding of the output heatmap, if not the first.")
    ] = None,
    trust: TrustOption = None,
) -> None:
    """Export a neural network to ONNX."""
    from pneumo.inference.export import export_onnx

    export_onnx(_load_model(run, "cpu", trust, finding=finding), output)


@app.command("train-finder")
def train_lung_segmenter(
    masks: Annotated[Path, typer.Argument(metavar="DIR_OR_CSV", help="Images with lung masks, as for model=unet.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The weights file to write.")],
    unmasked: Annotated[
        list[Path] | None, typer.Option(metavar="DIR_OR_CSV", help="Additional images, which get pseudo-label masks.")
    ] = None,
    steps: Annotated[int, typer.Option(min=20, metavar="N", help="Batches to train on.")] = 8000,
) -> None:
    """Train the bundled lung segmenter."""
    from pneumo.training import lung_segmenter

    lung_segmenter.train_lung_segmenter(masks, unmasked or [], output, steps)


@app.command()
def train_builtin(
    kermany: Annotated[Path, typer.Argument(metavar="KERMANY", help="The directory of the Kermany data set.")],
    adults: Annotated[
        Path,
        typer.Argument(metavar="ADULTS", help="The label table of NIH and RSNA images, with a column per finding."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The checkpoint to write.")],
    run: Annotated[
        Path | None, typer.Option("--run", metavar="RUN", help="Pack this finished run instead of training one.")
    ] = None,
) -> None:
    """Train the bundled model: experiment=best on all findings, packed into a small file."""
    from pneumo.cli.arguments import quote_value
    from pneumo.cli.hydra_app import train as train_run
    from pneumo.training.builtin import pack_builtin

    if output.exists():
        raise PneumoError(f"{output} exists: move it, or choose another -o")
    if run is None:
        roots = f"[{quote_value(str(kermany))},{quote_value(str(adults))}]"
        # The hardest view sets the threshold. At the preset's 0.93, a fifth of the normal validation images is flagged.
        run = train_run(["experiment=best", "data.findings=all", "target_sensitivity=0.9", f"data.root={roots}"])
    pack_builtin(run, kermany, adults, output)


def main() -> None:
    """Run the subcommand in `sys.argv`."""
    if sys.argv[1:2] == ["train"]:  # its options, --help too, are Hydra's
        return train()
    # Garbage collection of PyTorch's objects during imports slows a short command.
    # `gc.freeze` at exit would be faster still, but makes triton print its leaked objects.
    gc.set_threshold(50_000)
    with configure_terminal(), exit_on_error(), limit_threads():
        return app(prog_name="pneumo")


def _load_model(
    run: Path,
    device: str,
    trust: list[str] | None,
    threshold: float | None = None,
    prevalence: float | None = None,
    finding: str | None = None,
) -> "Predictor":
    from pneumo.inference.loading import load_predictor

    if trust:
        sys.path.append(str(Path.cwd()))  # where training found the custom modules
    return load_predictor(run, device, trust or (), threshold, prevalence, finding)


def _parse_source_config(
    overrides: list[str] | None, positive: str | None, patient_pattern: str | None
) -> "SourceConfig":
    """Build the data source config from the values of --set, --positive and --patient-pattern."""
    from pneumo.config.keys import JsonDict, validate_config
    from pneumo.config.label_overrides import LABEL_OVERRIDE, unquote_class_name
    from pneumo.config.schema import SourceConfig

    values: JsonDict = {"positive": positive, "patient_pattern": patient_pattern}
    for override in overrides or ():
        override = override.lstrip("+").removeprefix("data.")
        key, equals, value = override.partition("=")
        if not equals:
            raise PneumoError(f"--set takes KEY=VALUE, got {override}")
        if label := LABEL_OVERRIDE.fullmatch(f"data.{override}"):  # a label may contain =
            key, value = label[1].removeprefix("data.") + label[2], unquote_class_name(label[3])
        section, dot, name = key.partition(".")
        parsed_value = None if value == "null" else value
        if key in ("subgroups", "readers") or (key == "findings" and value != "all"):
            names = [name.strip(" '\"") for name in value.removeprefix("[").removesuffix("]").split(",")]
            values[section] = [name for name in names if name]
        elif dot:
            values[section] = {**(values.get(section) or {}), name: parsed_value}
        else:
            values[section] = parsed_value
    return validate_config(SourceConfig, values, "data.")
