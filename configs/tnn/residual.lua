-- A chain whose input is added to its output, as one layer from x to y:
--   residual{width = 64, {norm = {type = "RMSNorm"}}, {gru = {type = "GRU", dim = 64}}}
local series = require("tnn._series")

return function(given)
  local graph, last = series("residual", given)
  if graph.layers.sum then error('residual adds a layer named "sum" itself. Rename yours.', 0) end
  graph.layers.sum = {type = "Add"}
  table.insert(graph.connections, {"<input>.x", "sum[1]"})
  table.insert(graph.connections, {last, "sum[2]"})
  table.insert(graph.connections, {"sum", "<output>.y"})
  return graph
end
