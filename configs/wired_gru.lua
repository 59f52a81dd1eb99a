-- A language model whose GRU is wired gate by gate. It computes what the GRU layer does.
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
