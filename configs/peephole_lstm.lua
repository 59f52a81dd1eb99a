-- A language model on a peephole LSTM, wired gate by gate: the gates also see the cell state c.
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
