"""`provenance serve`."""

from argparse import Namespace

from ..app import serve
from ..credentials import read_anchors
from ..outputs.log import OutputLog
from .arguments import load_signer


def run_command(arguments: Namespace) -> int:
    """Run the web app until it is interrupted."""
    serve(
        arguments.registries,
        **{name: getattr(arguments, name) for name in ("host", "port", "concept_details")},
        anchors=read_anchors(arguments.trust_anchors),
        output_log=OutputLog(arguments.output_log, create=False) if arguments.output_log else None,
        signer=load_signer(arguments),
    )
    return 0
