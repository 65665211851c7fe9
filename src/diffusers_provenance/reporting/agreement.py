"""The agreement between the credited concepts and the content, as text."""

from ..core import format_items
from ..evaluation.agreement import Agreement


def format_agreement(agreement: Agreement) -> str:
    """Return the kappa, and how reliable the classifier is."""
    kappa = f"{agreement.kappa:.2f} +- {agreement.kappa_error:.2f} on {agreement.sample_count:,} attributed samples"
    accuracy = f"{agreement.classifier_accuracy:.1%} on {agreement.classifier_example_count:,} training examples"
    lines = [f"Agreement of the credited concepts with a classifier of the content: a kappa of {kappa}."]
    lines.append(f"The classifier's held-out accuracy is {accuracy}.")
    if agreement.indistinct_concepts:
        lines.append(f"It misses most training examples of {format_items(agreement.indistinct_concepts)}.")
    return "\n".join(lines)
