"""Complete training programs. This is the Python interface to ``python -m seqkit``."""

from seqkit._base.publishing import publish_classes as _publish_classes
from seqkit.recipes.catalogue import load, train
from seqkit.recipes.errors import InputError, InputWarning
from seqkit.recipes.reading.splits import film_reviews
from seqkit.recipes.tasks.lm import LanguageModel
from seqkit.recipes.tasks.sentiment import Classifier
from seqkit.recipes.tasks.tag import Tagger
from seqkit.recipes.text import Vocabulary, tokenize
from seqkit.recipes.training import Result

__all__ = [
    "Classifier",
    "InputError",
    "InputWarning",
    "LanguageModel",
    "Result",
    "Tagger",
    "Vocabulary",
    "film_reviews",
    "load",
    "tokenize",
    "train",
]

_publish_classes(__name__)
