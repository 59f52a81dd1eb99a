-- A language model whose LSTM is wired gate by gate. It computes what the LSTM layer does: a start for a cell of your own.
local graph, language_model = require("tnn.graph"), require("tnn.language_model")
local hidden = vars.hidden or 128

-- add(name, layer, sources...) puts a layer into the cell. Each source is a port, or {port, delay}.
local cell, add = graph{inputs = {x = hidden}, outputs = {h = "h"}}

for _, gate in ipairs({"i", "f", "g", "o"}) do
  add("x_" .. gate, {type = "Affine", dim = hidden, init = {bias = gate == "f" and 1 or 0}}, "<input>.x")
  add("h_" .. gate, {type = "Affine", dim = hidden, bias = false}, {"h", 1})
  add("sum_" .. gate, {type = "Add"}, "x_" .. gate, "h_" .. gate)
end
add("i", {type = "Sigmoid"}, "sum_i")
add("f", {type = "Sigmoid"}, "sum_f")
add("g", {type = "Tanh"}, "sum_g")
add("o", {type = "Sigmoid"}, "sum_o")
add("kept", {type = "Multiply"}, "f", {"c", 1})
add("written", {type = "Multiply"}, "i", "g")
add("c", {type = "Add"}, "kept", "written")
add("squashed", {type = "Tanh"}, "c")
add("h", {type = "Multiply"}, "o", "squashed")

return language_model{
  vocab = vars.vocab or 65, dim = hidden, layers = vars.layers or 2,
  cell = cell, ports = {"x", "h"},
  train = {optimizer = "adam", lr = 0.003},
}
