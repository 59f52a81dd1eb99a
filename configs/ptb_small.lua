-- The small Penn Treebank model of Zaremba, Sutskever and Vinyals (2014), "Recurrent Neural Network Regularization".
local language_model = require("tnn.language_model")
local hidden = 200
local init = {type = "uniform", scale = 0.1}  -- every weight and bias in [-0.1, 0.1]

return language_model{
  vocab = vars.vocab, dim = hidden, layers = 2,
  name = "lstm", cell = {type = "LSTM", dim = hidden, forget_bias = 0, init = init}, ports = {"x", "h"},
  embed = {init = init},
  out = {init = init},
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
