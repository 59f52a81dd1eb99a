-- An empty Graph, and a function that adds a layer to it with its sources. Each source is a port, or {port, offset}:
--   local cell, add = graph{inputs = {x = 64}, outputs = {h = "total"}}
--   add("total", {type = "Add"}, "<input>.x", {"total", 1})
local arguments = require("tnn._arguments")
local expect, show = arguments.expect, arguments.show

local function connection(source, target, what)
  if type(source) == "string" then return {source, target, 0} end
  expect(type(source) == "table" and type(source[1]) == "string", what, 'a port, or {port, offset}', source)
  local whole = {source[1], target}
  for key, value in pairs(source) do  -- whatever follows the port is judged as in any connection
    if key ~= 1 then whole[math.type(key) and key + 1 or key] = value end
  end
  return whole
end

return function(given)
  arguments.expect_options("graph", given, {"inputs", "outputs"})
  expect(type(given.inputs) == "table", "the inputs of graph", "a table of widths, such as {x = 64}", given.inputs)
  expect(type(given.outputs) == "table", "the outputs of graph", 'a table of ports, such as {h = "cell"}', given.outputs)

  local graph = {type = "Graph", inputs = given.inputs, layers = {}, connections = {}}
  for name, source in pairs(given.outputs) do
    expect(type(name) == "string", "the key of an output of graph", 'its name, as in {h = "cell.h"}', name)
    expect(type(source) == "string", "the output " .. show(name) .. " of graph", 'a port, such as "cell.h"', source)
    table.insert(graph.connections, {source, "<output>." .. name})
  end

  local added = 0
  local function add(name, layer, ...)
    expect(type(name) == "string", "the first argument of add", "the layer's name", name)
    arguments.expect_layer(show(name), layer)
    if graph.layers[name] then error("the graph already has a layer named " .. show(name) .. ". Rename one.", 0) end
    graph.layers[name] = layer
    local sources = table.pack(...)
    for port = 1, sources.n do
      added = added + 1  -- the outputs' connections stay last
      local what = "source " .. port .. " of " .. show(name)
      table.insert(graph.connections, added, connection(sources[port], name .. "[" .. port .. "]", what))
    end
  end
  return graph, add
end
