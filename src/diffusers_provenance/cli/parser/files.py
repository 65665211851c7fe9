"""The arguments of the commands that mark or check files."""

from argparse import ArgumentParser
from pathlib import Path

from .options import (
    add_option,
    add_output_lookup,
    add_output_recording,
    add_registry,
    add_result_signing,
    add_signing,
    add_trust_anchors,
)


def _add_shard_options(parser: ArgumentParser, default: str) -> None:
    help = f"a media column, or a WebDataset member's extension; repeatable (default: {default})"
    add_option(parser, "--column NAME", help, action="append", default=[])
    add_option(parser, "--config-name NAME", "the configuration of a Hub data set (default: its default)")
    add_option(parser, "--split NAME", "a Hub data set's split; repeatable (default: all)", action="append", default=[])


def _add_inputs(parser: ArgumentParser, scope: str) -> None:
    add_registry(parser)
    help = "files, directories to search recursively, parquet files, WebDataset shards, or ids of Hub data sets"
    add_option(parser, "paths PATH", help, nargs="+", type=str)
    add_option(parser, "--fpr X", f"the bound on the false-positive rate {scope} (default: 1e-6)", default=1e-6)
    _add_shard_options(parser, "all")


def _add_further_registries(parser: ArgumentParser) -> None:
    add_option(parser, "--also REGISTRY", "a further registry to test against; repeatable", action="append", default=[])


def add_mark_arguments(parser: ArgumentParser) -> None:
    """Write watermarked copies of a file, a directory, shards or a data set.

    Each saved file is verified. A file that cannot carry the watermark is reported and not written. An input is
    never overwritten. An interrupted run resumes.
    """
    add_registry(parser)
    help = "a file, a shard, a directory of either, or a Hub data set's id; its layout and file names are mirrored"
    add_option(parser, "input INPUT", help, type=str)
    add_option(parser, "output OUTPUT", "the output directory, or an output file, whose extension selects the format")
    help = "a concept to embed; repeatable (default: each subdirectory's name, or each row's concept column)"
    add_option(parser, "--concept NAME", help, action="append")
    add_option(parser, "--concept-column NAME", "the columns of a row's concepts, with commas (default: detected)")
    _add_shard_options(parser, "the only one")
    add_option(parser, "--overwrite", "replace any existing output, not only an identical watermarked copy")
    add_signing(parser)
    add_output_recording(parser)


def add_attribute_arguments(parser: ArgumentParser) -> None:
    """Detect the model and the concepts in each image, audio or video file.

    The verdict is attributed, model-only, not-found or error. The exit status is 1 if a file is unreadable, and
    otherwise 0, whatever the verdicts.
    """
    _add_inputs(parser, "for each file")
    _add_further_registries(parser)
    add_option(parser, "--json", "print one JSON object per file, in input order")
    add_trust_anchors(parser)
    add_output_lookup(parser)
    add_result_signing(parser, ", and --json or --signed-results")
    add_option(parser, "--signed-results DIR", "write each signed result to DIR/<the file's SHA-256>.jws")
    add_option(parser, "--journal FILE", "record each result in this file, from which a later run resumes")


def add_verify_arguments(parser: ArgumentParser) -> None:
    """Verify a signed result against a file and trust anchors.

    The exit status is 0 if it is verified, and otherwise 1.
    """
    add_option(parser, "result PATH", "a .jws file, or the output of attribute --json")
    add_option(parser, "file FILE", "the file that the result is about")
    add_option(parser, "--trust-anchors PEM", "the root certificates whose signatures are trusted", required=True)
    add_option(parser, "--json", "print the signed claims as one JSON object")


def add_audit_arguments(parser: ArgumentParser) -> None:
    """Test whether a model was trained on watermarked data, by pooling its outputs.

    The evidence of all files is pooled and searched, which detects watermarks too weak for a single file.
    """
    _add_inputs(parser, "for the entire audit")
    _add_further_registries(parser)
    add_option(parser, "--json", "print the result as one JSON object")
    add_option(parser, "--output DIR", "write audit.json and audit.html into this directory")
    add_option(parser, "--journal FILE", "resume from this file, and update it (default: a temporary one in --output)")


def add_ledger_arguments(parser: ArgumentParser) -> None:
    """Attribute a model's outputs, and write a statement for each contributor.

    An interrupted run resumes from the journal in its output directory.
    """
    _add_inputs(parser, "for each file")
    add_option(
        parser, "--output DIR", "the directory of the statement and journal (default: ledger)", default=Path("ledger")
    )
    add_option(parser, "--calibration DIR", "outputs in a subdirectory per concept, on which recall is measured")
    add_option(parser, "--count-copies", "count every distinct file (default: files with equal content count once)")
    _add_further_registries(parser)
    add_option(parser, "--weights FILE", "a CSV table with a weight for each output, such as its revenue")
    add_option(parser, "--file-column NAME", "the column of --weights that names the file (default: detected)")
    add_option(parser, "--weight-column NAME", "the column of --weights that has the weight (default: detected)")
