-- The whole table of a language model: embed, a stack of cells, an optional norm, out and ce.
--   return language_model{vocab = vars.vocab, dim = 128, layers = 2, cell = {type = "GRU", dim = 128}}
local arguments = require("tnn._arguments")
local expect = arguments.expect

local OPTIONS = {"vocab", "dim", "cell", "layers", "name", "ports", "norm", "dropout", "tied", "embed", "out", "train"}
local DEFAULTS = {layers = 1, name = "cell", dropout = 0, tied = false, embed = {}, out = {}}

local function merged(base, changes)
  local all = {}
  for key, value in pairs(base) do all[key] = value end
  for key, value in pairs(changes) do all[key] = value end
  return all
end

local function checked(given)
  arguments.expect_options("language_model", given, OPTIONS)
  local options = merged(DEFAULTS, given)
  local depth, ports = options.layers, options.ports
  arguments.expect_layer("cell", options.cell)
  if options.norm then arguments.expect_layer("norm", options.norm) end
  expect(type(depth) == "number" and math.tointeger(depth) and depth >= 0, "layers", "a whole number of cells", depth)
  expect(type(options.name) == "string", "name", 'text, such as "lstm"', options.name)
  expect(type(options.dropout) == "number", "dropout", "a rate, such as 0.2", options.dropout)
  expect(type(options.tied) == "boolean", "tied", "true or false", options.tied)
  for _, end_layer in ipairs({"embed", "out"}) do
    expect(type(options[end_layer]) == "table", end_layer, "a table of that layer's options", options[end_layer])
  end
  local is_pair = type(ports) == "table" and #ports == 2 and type(ports[1]) == "string" and type(ports[2]) == "string"
  expect(ports == nil or is_pair, "ports", 'the names of the cell\'s input and output, such as {"x", "h"}', ports)
  return options
end

-- Adds the layers from embed to out, and returns the connections between them.
local function stack(options, layers)
  local connections, ports = {}, options.ports
  local function port(layer, name) return ports and layer .. "." .. name or layer end
  local below = port("embed", "y")

  local function add(name, layer, input, output)
    layers[name] = layer
    table.insert(connections, {below, input or name})
    below = output or name
  end
  local function drop(name)
    if options.dropout ~= 0 then add("drop_" .. name, {type = "Dropout", rate = options.dropout}) end
  end

  layers.embed = merged({type = "Embedding", vocab = options.vocab, dim = options.dim}, options.embed)
  drop("embed")
  for level = 1, math.tointeger(options.layers) do
    local name = options.name .. level
    add(name, options.cell, port(name, ports and ports[1]), port(name, ports and ports[2]))
    drop(name)
  end
  if options.norm then add("norm", options.norm) end
  local out = {type = "Affine", dim = options.vocab, params = options.tied and {weight = "embed.weight"} or nil}
  add("out", merged(out, options.out), port("out", "x"))
  return connections
end

return function(given)
  local options = checked(given)
  local layers = {ce = {type = "SoftmaxCE"}}
  local connections = {
    {"<input>.tokens", "embed.ids"},
    {"out.y", "ce.logits"},
    {"<input>.targets", "ce.label"},
    {"ce.loss", "<output>.loss"},
    {"out.y", "<output>.logits"},
  }
  -- A run resumes only on the very list that it began with, so each form keeps the order that its configs have had.
  local after = options.ports and options.cell.type ~= "Graph" and 1 or #connections
  for i, connection in ipairs(stack(options, layers)) do table.insert(connections, after + i, connection) end
  local inputs = {tokens = "index", targets = "index"}
  return {inputs = inputs, layers = layers, connections = connections, train = options.train}
end
