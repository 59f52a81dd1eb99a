-- Frames to labels: a convolution, subsampling, bidirectional LSTM layers and CTC. `classes` counts the blank, 0.
-- With `symbols`, the input is an index below that, such as a letter, and is only embedded.
local graph = require("tnn.graph")
local hidden = vars.hidden or 128

local net, add = graph{
  inputs = {features = vars.symbols and "index" or vars.features or 13, labels = "index"},
  outputs = {loss = "ctc", logits = "out"},
}
local last = "front"
if vars.symbols then
  add("front", {type = "Embedding", vocab = vars.symbols, dim = 64, init = {type = "normal", scale = 1}}, "<input>.features")
else
  add("conv", {type = "Conv", dim = 64, kernel = 5, ahead = 2}, "<input>.features")
  add("slower", {type = "Subsample", every = vars.every or 3}, "conv")
  add("front", {type = "ReLU"}, "slower")
end
for n = 1, vars.layers or 2 do
  add("forward" .. n, {type = "LSTM", dim = hidden}, last)
  add("backward" .. n, {type = "LSTM", dim = hidden, reverse = true}, last)
  add("both" .. n, {type = "Concat"}, "forward" .. n .. ".h", "backward" .. n .. ".h")
  last = "both" .. n
end
add("out", {type = "Affine", dim = vars.classes or 11}, last)
add("ctc", {type = "CTC", zero_infinity = vars.zero_infinity or false}, "out", "<input>.labels")
return {inputs = net.inputs, layers = net.layers, connections = net.connections}
