-- A two-layer GRU language model. Change it with, for example: --set hidden=256 --set dropout=0.2
local language_model = require("tnn.language_model")
local hidden = vars.hidden or 128
local dropout = vars.dropout or 0  -- on each GRU's output h; the state that loops back is kept whole

return language_model{
  vocab = vars.vocab, dim = hidden, layers = 2,
  name = "gru", cell = {type = "GRU", dim = hidden, dropout = dropout}, ports = {"x", "h"},
  embed = {init = {type = "normal", scale = 1}},
  train = {optimizer = "adam", lr = 0.003},
}
