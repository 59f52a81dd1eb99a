-- Gives a whole sequence of float vectors one of `classes` labels, from the mean of a GRU's outputs.
return {
  inputs = {features = vars.features or 13, label = "index"},
  layers = {
    cell = {type = "GRU", dim = vars.hidden or 64},
    pool = {type = "Pool", mode = vars.pool or "mean"},
    out = {type = "Affine", dim = vars.classes or 10},  -- from here on, once for each sequence
    ce = {type = "SoftmaxCE"},
  },
  connections = {
    {"<input>.features", "cell.x"},
    {"cell.h", "pool.x"},
    {"pool.y", "out.x"},
    {"out.y", "ce.logits"},
    {"<input>.label", "ce.label"},
    {"ce.loss", "<output>.loss"},
    {"out.y", "<output>.logits"},
  },
}
