-- A language model on a peephole LSTM, wired gate by gate: the gates also see the cell state c.
local graph, language_model = require("tnn.graph"), require("tnn.language_model")
local hidden = vars.hidden or 128

-- add(name, layer, sources...) puts a layer into the cell. Each source is a port, or {port, delay}.
local cell, add = graph{inputs = {x = hidden}, outputs = {h = "h"}}

for _, gate in ipairs({"i", "f", "g", "o"}) do
  add("x_" .. gate, {type = "Affine", dim = hidden, init = {bias = gate == "f" and 1 or 0}}, "<input>.x")
  add("h_" .. gate, {type = "Affine", dim = hidden, bias = false}, {"h", 1})
end
-- The input and forget gates see the last step's c, and the output gate sees the new one.
for gate, delay in pairs({i = 1, f = 1, o = 0}) do
  add("c_" .. gate, {type = "Scale", init = 0}, {"c", delay})
  add("sum_" .. gate, {type = "Add"}, "x_" .. gate, "h_" .. gate, "c_" .. gate)
  add(gate, {type = "Sigmoid"}, "sum_" .. gate)
end
add("sum_g", {type = "Add"}, "x_g", "h_g")
add("g", {type = "Tanh"}, "sum_g")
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
