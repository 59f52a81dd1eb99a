-- A language model on a loop with delays 1 and 4: h(t) = tanh(W x(t) + U h(t-1) + V h(t-4)).
local language_model = require("tnn.language_model")
local hidden = vars.hidden or 128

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

return language_model{
  vocab = vars.vocab or 65, dim = hidden, layers = vars.layers or 2,
  cell = cell, ports = {"x", "h"},
  train = {optimizer = "adam", lr = 0.003},
}
