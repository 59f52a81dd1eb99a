-- Predicts a series' next value. Where `known` is 0 it takes its own last prediction in place of `value`, so it
-- forecasts inside its loop, and learns from its own errors.
local graph = require("tnn.graph")
local features = vars.features or 1

local net, add = graph{
  inputs = {value = features, known = 1, target = features},
  outputs = {loss = "error", prediction = "out"},
}
add("known", {type = "Repeat", dim = features}, "<input>.known")
add("surprise", {type = "Subtract"}, "<input>.value", {"out", 1})
add("correction", {type = "Multiply"}, "known", "surprise")
add("present", {type = "Add"}, {"out", 1}, "correction")
add("cell", {type = "GRU", dim = vars.hidden or 64}, "present")
add("out", {type = "Affine", dim = features}, "cell.h")
add("error", {type = "MSE"}, "out", "<input>.target")
return {inputs = net.inputs, layers = net.layers, connections = net.connections}
