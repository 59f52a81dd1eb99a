-- A language model on an sLSTM: exponential input and forget gates, with a normaliser n and a stabiliser m.
local vocab, hidden = vars.vocab or 65, vars.hidden or 128

local cell = {type = "Graph", inputs = {x = hidden}, layers = {}, connections = {}}

-- Add a layer to the cell. Each source is a port, or {port, delay}.
local function add(name, layer, ...)
  cell.layers[name] = layer
  for port, source in ipairs({...}) do
    if type(source) == "string" then source = {source, 0} end
    table.insert(cell.connections, {source[1], name .. "[" .. port .. "]", source[2]})
  end
end

for _, gate in ipairs({"i", "f", "g", "o"}) do
  add("x_" .. gate, {type = "Affine", dim = hidden}, "<input>.x")
  add("h_" .. gate, {type = "Affine", dim = hidden, bias = false}, {"h", 1})
  add("sum_" .. gate, {type = "Add"}, "x_" .. gate, "h_" .. gate)
end
-- Both gates are divided by exp(m), which cancels in c / n and keeps the exponents at or below 0.
add("log_f", {type = "Add"}, "sum_f", {"m", 1})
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
table.insert(cell.connections, {"h", "<output>.h"})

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
