"""Language modelling: train, resume, evaluate, sample and score.

from tnn import lm

model = lm.train("lstm_lm", "train.txt", "runs/first", valid="valid.txt", epochs=5)
print(model.evaluate("test.txt").perplexity, model.sample("Once"))
"""

from tnn.lm._model import LanguageModel, load
from tnn.lm._scoring import Score
from tnn.lm._train import train
from tnn.lm._vocabulary import Vocabulary

__all__ = ["LanguageModel", "Score", "Vocabulary", "load", "train"]
