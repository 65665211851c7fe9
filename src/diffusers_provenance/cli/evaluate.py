"""`provenance evaluate`."""

import json
from argparse import Namespace

from ..core import DEFAULT_FPR, ProvenanceError, check_fpr, require_extra
from ..evaluation import models
from ..evaluation.files import FileReport, evaluate_files
from ..evaluation.handlers import EVALUATION_HANDLERS
from ..evaluation.quality import load_feature_extractor
from ..evaluation.sampling import SAMPLE_FPR
from ..media.dataset import check_dataset_dependencies, load_concept_dataset
from ..media.files import iter_media_files
from ..pipelines.base import DEFAULT_STEPS
from ..pipelines.loading import load_autoencoder
from ..registry import Registry
from ..reporting import evaluation as reporting
from ..reporting.report_directory import ReportDirectory
from ..runtime import get_default_device
from .arguments import load_model

_REPORT_FILE = "report.json"
_DATASET_OPTIONS = ("column", "concept_column", "caption_column", "literal_directory_names")


def _evaluate_model(arguments: Namespace, registry: Registry, fpr: float) -> models.ModelReport:
    names = {models.MODEL: arguments.model, models.UNMARKED_CONTROL: arguments.unmarked}
    names |= {models.BASE_CONTROL: arguments.base, models.ABLATION_CONTROL: arguments.without_wcl}
    pipelines = {source: load_model(name, arguments.dtype, registry) for source, name in names.items() if name}
    options = {name: getattr(arguments, name) for name in ("seed", "guidance_scale", "seconds", "paper_protocol")}
    options |= {"count": arguments.num_images, "steps": arguments.steps or DEFAULT_STEPS, "prompts": arguments.prompt}
    if arguments.data:
        metadata, codebook = pipelines[models.MODEL].marks, registry.codebook
        concepts = metadata.concepts if metadata else codebook.names
        data_options = {name: getattr(arguments, name) for name in _DATASET_OPTIONS}
        data_options["default_concept"] = concepts[0] if len(concepts) == 1 else codebook.model_id
        options["dataset"] = load_concept_dataset(arguments.data, codebook.modality, with_captions=True, **data_options)
        if arguments.quality_model.lower() != "none":
            feature_model = EVALUATION_HANDLERS[codebook.modality].feature_model or arguments.quality_model
            options["extract_features"] = load_feature_extractor(feature_model, get_default_device())
    return models.evaluate_model(registry, pipelines, arguments.output, fpr=fpr, **options)


def _evaluate_files(arguments: Namespace, registry: Registry, fpr: float) -> FileReport:
    handler = EVALUATION_HANDLERS[registry.codebook.modality]
    attacks = dict(handler.attacks if arguments.edits else {})
    if arguments.vae:
        model = load_autoencoder(arguments.vae)
        attacks |= handler.create_autoencoder_attacks(handler.create_autoencoder(model).for_inference(model))
    files = list(iter_media_files(arguments.files, [registry.codebook.modality]))
    return evaluate_files(registry, files, attacks, fpr, arguments.size)


def run_command(arguments: Namespace) -> int:
    """Evaluate a model or a codec, print the tables, and save the report. The output is checked beforehand."""
    check_fpr(fpr := (SAMPLE_FPR if arguments.model else DEFAULT_FPR) if arguments.fpr is None else arguments.fpr)
    if arguments.model and not arguments.output:
        raise ProvenanceError("--model needs --output, for its samples")
    registry = Registry.from_pretrained(arguments.registry)
    modality, key_fingerprint = registry.codebook.modality, registry.codebook.key_fingerprint
    if arguments.size and not EVALUATION_HANDLERS[modality].crop_to_square:
        raise ProvenanceError(f"--size is for images, and this is a registry for {modality}")
    if arguments.model and arguments.data:
        check_dataset_dependencies(arguments.data, modality)
    file_names = [_REPORT_FILE, reporting.CONTACT_SHEET_FILE] if arguments.model else [_REPORT_FILE]
    if arguments.model and EVALUATION_HANDLERS[modality].has_dual_benchmark:
        require_extra("train", "matplotlib")
        file_names += reporting.CHART_FILES.values()
    if directory := arguments.output and ReportDirectory(
        arguments.output, file_names, registry.codebook.key_fingerprints
    ):
        directory.check_writable()
    report: FileReport | models.ModelReport
    if arguments.model:
        print(reporting.format_model_report(report := _evaluate_model(arguments, registry, fpr)))
    else:
        print(reporting.format_file_report(report := _evaluate_files(arguments, registry, fpr)))
    if directory:
        files = {_REPORT_FILE: json.dumps(report.to_dict() | {"key_fingerprint": key_fingerprint}, indent=1).encode()}
        files |= reporting.render_model_figures(report, modality) if isinstance(report, models.ModelReport) else {}
        directory.save(files, includes_earlier_inputs=False)
        print(f"Wrote {', '.join(files)} into {arguments.output}")
    return 0
