-- The small Penn Treebank model of Zaremba, Sutskever and Vinyals (2014), "Recurrent Neural Network Regularization".
local hidden = 200
local init = {type = "uniform", scale = 0.1}  -- every weight and bias in [-0.1, 0.1]

return {
  inputs = {tokens = "index", targets = "index"},
  layers = {
    embed = {type = "Embedding", vocab = vars.vocab, dim = hidden, init = init},
    lstm1 = {type = "LSTM", dim = hidden, forget_bias = 0, init = init},
    lstm2 = {type = "LSTM", dim = hidden, forget_bias = 0, init = init},
    out = {type = "Affine", dim = vars.vocab, init = init},
    ce = {type = "SoftmaxCE"},
  },
  connections = {
    {"<input>.tokens", "embed.ids"},
    {"embed.y", "lstm1.x"},
    {"lstm1.h", "lstm2.x"},
    {"lstm2.h", "out.x"},
    {"out.y", "ce.logits"},
    {"<input>.targets", "ce.label"},
    {"ce.loss", "<output>.loss"},
    {"out.y", "<output>.logits"},
  },
  train = {
    unit = "word",
    batch_size = 20,
    chunk_size = 20,
    epochs = 13,
    optimizer = "sgd",
    lr = 1,
    clip_norm = 5,
    average = "rows",  -- the loss is summed over steps
    decay = "fixed",   -- the rate is 1 for four epochs, then 1/2, 1/4, ...
    decay_after = 4,
    decay_factor = 0.5,
  },
}
