-- An LSTM language model. Change it with, for example: --set hidden=256 --set dropout=0.2 --set tied=true
local language_model = require("tnn.language_model")
local hidden, depth = vars.hidden or 128, vars.layers or 2
assert(math.tointeger(depth) and depth >= 1, "layers must be a whole number of at least 1")

return language_model{
  vocab = vars.vocab, dim = hidden, layers = depth,
  name = "lstm", cell = {type = "LSTM", dim = hidden},  -- h_prev and c_prev are left unwired, so they loop back
  dropout = vars.dropout or 0,                          -- after the embedding and after each LSTM
  tied = vars.tied,                                     -- the output layer shares the embedding's weights
  -- A large embedding learns sooner, but one that also serves as the output weights must start small.
  embed = {init = {type = "normal", scale = vars.tied and 0.1 or 1}},
  train = {optimizer = "adam", lr = 0.003},
}
