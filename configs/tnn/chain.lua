-- Layers one after another, as one layer from x to y:
--   chain{width = 64, {up = {type = "Affine", dim = 256}}, {gelu = {type = "GELU"}}}
local series = require("tnn._series")

return function(given)
  local graph, last = series("chain", given)
  table.insert(graph.connections, {last, "<output>.y"})
  return graph
end
