-- A language model whose GRU is wired gate by gate. It computes what the GRU layer does.
local graph, language_model = require("tnn.graph"), require("tnn.language_model")
local hidden = vars.hidden or 128

-- add(name, layer, sources...) puts a layer into the cell. Each source is a port, or {port, delay}.
local cell, add = graph{inputs = {x = hidden}, outputs = {h = "h"}}

for _, gate in ipairs({"r", "z", "n"}) do
  add("x_" .. gate, {type = "Affine", dim = hidden}, "<input>.x")
  add("h_" .. gate, {type = "Affine", dim = hidden}, {"h", 1})
end
for _, gate in ipairs({"r", "z"}) do
  add("sum_" .. gate, {type = "Add"}, "x_" .. gate, "h_" .. gate)
  add(gate, {type = "Sigmoid"}, "sum_" .. gate)
end
add("recalled", {type = "Multiply"}, "r", "h_n")
add("sum_n", {type = "Add"}, "x_n", "recalled")
add("n", {type = "Tanh"}, "sum_n")
-- h = z * h_prev + (1 - z) * n, written as n + z * (h_prev - n).
add("change", {type = "Subtract"}, {"h", 1}, "n")
add("kept", {type = "Multiply"}, "z", "change")
add("h", {type = "Add"}, "n", "kept")

return language_model{
  vocab = vars.vocab or 65, dim = hidden, layers = vars.layers or 2,
  cell = cell, ports = {"x", "h"},
  train = {optimizer = "adam", lr = 0.003},
}
