"""Errors, storage, keys, the codebook and the detector. Nothing here imports torch.

The exports are lazy, so that `provenance --help` imports neither pydantic nor SciPy.
"""

lazy from .attribution import Attribution, Match, Verdict, sort_by_p_value
lazy from .card_metadata import LICENCE_FILE, LICENCE_KEYS, ModelCardMetadata
lazy from .codebook import CODEBOOK_FILE, Codebook, Label, format_label, get_concept_names
lazy from .concepts import DETAIL_FIELDS, Concept, ConceptLike, ConceptUpdate, compute_concept_code, normalize_name
lazy from .detector import DEFAULT_FPR, MAX_CONCEPTS_PER_FILE, Detector, check_fpr, merge_attributions
lazy from .errors import CannotCarryMark, MarksNotLearned, ProvenanceError, UnreadableFile, format_items, prefix_path
lazy from .extras import MissingExtraError, require_extra
lazy from .key_ring import KeyEntry, KeyRing
lazy from .keys import Key
lazy from .output_match import OutputMatch
lazy from .progress import track_progress
lazy from .storage import (
    Digest,
    PathLike,
    Record,
    create_temporary_path,
    hash_file,
    is_inside,
    parse_record,
    read_record,
    replace_atomically,
    stage_directory,
    stage_files,
    write_file,
)
