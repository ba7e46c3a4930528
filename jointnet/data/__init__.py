"""Loading tables, corpora and manifests as batches of simulated scenes and array recordings."""

from jointnet.data.batch import Batch, Labels
from jointnet.data.corpus import Corpus
from jointnet.data.settings import DataSettings

__all__ = ["Batch", "Corpus", "DataSettings", "Labels"]
