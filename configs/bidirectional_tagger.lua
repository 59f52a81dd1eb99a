-- Gives each step of a sequence of float vectors one of `classes` tags, seeing both its past and its future.
local hidden = vars.hidden or 64

return {
  inputs = {features = vars.features or 8, tags = "index"},
  layers = {
    forward = {type = "LSTM", dim = hidden},
    backward = {type = "LSTM", dim = hidden, reverse = true}, -- starts at each sequence's own last step
    both = {type = "Concat"},
    out = {type = "Affine", dim = vars.classes or 5},
    ce = {type = "SoftmaxCE"},
  },
  connections = {
    {"<input>.features", "forward.x"},
    {"<input>.features", "backward.x"},
    {"forward.h", "both[1]"},
    {"backward.h", "both[2]"},
    {"both.y", "out.x"},
    {"out.y", "ce.logits"},
    {"<input>.tags", "ce.label"},
    {"ce.loss", "<output>.loss"},
    {"out.y", "<output>.logits"},
  },
}
