-- A two-layer GRU language model. Change it with, for example: --set hidden=256 --set dropout=0.2
local hidden = vars.hidden or 128
local dropout = vars.dropout or 0  -- on each GRU's output h; the state that loops back is kept whole

return {
  inputs = {tokens = "index", targets = "index"},
  layers = {
    embed = {type = "Embedding", vocab = vars.vocab, dim = hidden, init = {type = "normal", scale = 1}},
    gru1 = {type = "GRU", dim = hidden, dropout = dropout},
    gru2 = {type = "GRU", dim = hidden, dropout = dropout},
    out = {type = "Affine", dim = vars.vocab},
    ce = {type = "SoftmaxCE"},
  },
  connections = {
    {"<input>.tokens", "embed.ids"},
    {"embed.y", "gru1.x"},
    {"gru1.h", "gru2.x"},
    {"gru2.h", "out.x"},
    {"out.y", "ce.logits"},
    {"<input>.targets", "ce.label"},
    {"ce.loss", "<output>.loss"},
    {"out.y", "<output>.logits"},
  },
  train = {optimizer = "adam", lr = 0.003},
}
