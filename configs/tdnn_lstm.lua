-- A frame classifier: two time-delay layers that see both sides, then an LSTM. It looks 2 + 3 = 5 steps ahead.
local hidden = vars.hidden or 128

-- Splices its input at the given offsets (positive: the past, negative: the future), then Affine and ReLU.
local function tdnn(width, offsets)
  local connections = {{"splice", "affine"}, {"affine", "relu"}, {"relu", "<output>.y"}}
  for port, offset in ipairs(offsets) do
    table.insert(connections, {"<input>.x", "splice[" .. port .. "]", offset})
  end
  local layers = {splice = {type = "Concat"}, affine = {type = "Affine", dim = hidden}, relu = {type = "ReLU"}}
  return {type = "Graph", inputs = {x = width}, layers = layers, connections = connections}
end

local features = vars.features or 40
return {
  inputs = {features = features, tags = "index"},
  layers = {
    tdnn1 = tdnn(features, {2, 1, 0, -1, -2}),
    tdnn2 = tdnn(hidden, {3, 0, -3}),
    lstm = {type = "LSTM", dim = hidden},
    out = {type = "Affine", dim = vars.classes or 10},
    ce = {type = "SoftmaxCE"},
  },
  connections = {
    {"<input>.features", "tdnn1.x"},
    {"tdnn1.y", "tdnn2.x"},
    {"tdnn2.y", "lstm.x"},
    {"lstm.h", "out.x"},
    {"out.y", "ce.logits"},
    {"<input>.tags", "ce.label"},
    {"ce.loss", "<output>.loss"},
    {"out.y", "<output>.logits"},
  },
}
