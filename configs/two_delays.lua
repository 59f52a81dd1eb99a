-- A language model on a loop with delays 1 and 4: h(t) = tanh(W x(t) + U h(t-1) + V h(t-4)).
local vocab, hidden = vars.vocab or 65, vars.hidden or 128

local cell = {
  type = "Graph",
  inputs = {x = hidden},
  layers = {
    now = {type = "Affine", dim = hidden},
    near = {type = "Affine", dim = hidden, bias = false},
    far = {type = "Affine", dim = hidden, bias = false},
    sum = {type = "Add"},
    h = {type = "Tanh"},
  },
  connections = {
    {"<input>.x", "now"},
    {"h", "near", 1},
    {"h", "far", 4},
    {"now", "sum[1]"},
    {"near", "sum[2]"},
    {"far", "sum[3]"},
    {"sum", "h"},
    {"h", "<output>.h"},
  },
}

local layers = {
  embed = {type = "Embedding", vocab = vocab, dim = hidden},
  out = {type = "Affine", dim = vocab},
  ce = {type = "SoftmaxCE"},
}
local connections = {
  {"<input>.tokens", "embed.ids"},
  {"out.y", "ce.logits"},
  {"<input>.targets", "ce.label"},
  {"ce.loss", "<output>.loss"},
  {"out.y", "<output>.logits"},
}
local below = "embed.y"
for n = 1, vars.layers or 2 do
  layers["cell" .. n] = cell
  table.insert(connections, {below, "cell" .. n .. ".x"})
  below = "cell" .. n .. ".h"
end
table.insert(connections, {below, "out.x"})

return {
  inputs = {tokens = "index", targets = "index"},
  layers = layers,
  connections = connections,
  train = {optimizer = "adam", lr = 0.003},
}
