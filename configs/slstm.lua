-- A language model on an sLSTM: exponential input and forget gates, with a normaliser n and a stabiliser m.
local graph, language_model = require("tnn.graph"), require("tnn.language_model")
local hidden = vars.hidden or 128

-- add(name, layer, sources...) puts a layer into the cell. Each source is a port, or {port, delay}.
local cell, add = graph{inputs = {x = hidden}, outputs = {h = "h"}}

for _, gate in ipairs({"i", "f", "g", "o"}) do
  add("x_" .. gate, {type = "Affine", dim = hidden}, "<input>.x")
  add("h_" .. gate, {type = "Affine", dim = hidden, bias = false}, {"h", 1})
  add("sum_" .. gate, {type = "Add"}, "x_" .. gate, "h_" .. gate)
end
-- Both gates are divided by exp(m), which cancels in c / n and keeps the exponents at or below 0.
-- Before the first step there is nothing to keep, so m starts far below any gate, and n at 1.
add("m_before", {type = "Constant", dim = hidden, value = -1e30})
add("log_f", {type = "Add"}, "sum_f", {"m", 1, fallback = "m_before"})
add("m", {type = "Maximum"}, "log_f", "sum_i")
add("shifted_i", {type = "Subtract"}, "sum_i", "m")
add("shifted_f", {type = "Subtract"}, "log_f", "m")
add("i", {type = "Exp"}, "shifted_i")
add("f", {type = "Exp"}, "shifted_f")
add("g", {type = "Tanh"}, "sum_g")
add("o", {type = "Sigmoid"}, "sum_o")
add("kept_c", {type = "Multiply"}, "f", {"c", 1})
add("kept_n", {type = "Multiply"}, "f", {"n", 1})
add("written", {type = "Multiply"}, "i", "g")
add("c", {type = "Add"}, "kept_c", "written")
add("n", {type = "Add"}, "kept_n", "i")
add("normalised", {type = "Divide"}, "c", "n")
add("h", {type = "Multiply"}, "o", "normalised")

return language_model{
  vocab = vars.vocab or 65, dim = hidden, layers = vars.layers or 2,
  cell = cell, ports = {"x", "h"},
  train = {optimizer = "adam", lr = 0.003},
}
