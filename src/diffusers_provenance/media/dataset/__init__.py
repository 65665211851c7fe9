"""Training data sets of images or audio, labelled by concept."""

# Lazy, because `media_types` imports `concept_dataset`, and the other modules import `media_types`.
lazy from .concept_dataset import ConceptDataset
lazy from .layouts import DirectoryLayout
lazy from .loading import check_dataset_dependencies, create_unlabelled_dataset, load_concept_dataset
