-- What chain and residual share: a Graph whose layers run one after another from its input x.
local arguments = require("tnn._arguments")

-- Returns the Graph, which has no output yet, and the name of its last layer.
return function(module, given)
  arguments.expect_options(module, given, {"width"}, true)
  local width = given.width
  arguments.expect(type(width) == "number" or width == "index", "the width of " .. module, "its input's width", width)

  local graph, last = {type = "Graph", inputs = {x = width}, layers = {}, connections = {}}, nil
  for position, item in pairs(given) do  -- in order, and past any nil
    if position ~= "width" and item then
      local name, layer
      if type(item) == "table" then name, layer = next(item) end
      if type(name) ~= "string" or type(layer) ~= "table" or next(item, name) ~= nil then
        error(("item %d of %s must be one layer under its name, such as %s."):format(
          position, module, '{norm = {type = "RMSNorm"}}'), 0)
      end
      local shown = arguments.show(name)
      if graph.layers[name] then error(module .. " has two layers named " .. shown .. ". Rename one.", 0) end
      arguments.expect_layer(shown .. " in " .. module, layer)
      graph.layers[name] = layer
      table.insert(graph.connections, {last or "<input>.x", name})
      last = name
    end
  end
  if not last then error(module .. ' has no layers. List them after the width, as {norm = {type = "RMSNorm"}}.', 0) end
  return graph, last
end
