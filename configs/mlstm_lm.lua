-- A language model of mLSTM blocks (Beck et al. 2024). Change it with, for example: --set hidden=256 --set heads=4
local chain, residual = require("tnn.chain"), require("tnn.residual")
local language_model = require("tnn.language_model")
local hidden, dropout = vars.hidden or 128, vars.dropout or 0
local norm = {type = "RMSNorm", eps = 1e-5}
local drop = dropout ~= 0 and {drop = {type = "Dropout", rate = dropout}}

local mix = residual{
  width = hidden,
  {norm = norm},
  {conv = {type = "Conv", dim = hidden, kernel = 4, groups = hidden}},  -- each channel sees its last four steps
  {silu = {type = "SiLU"}},
  {cell = {type = "mLSTM", dim = hidden, heads = vars.heads or 2}},
  {cell_norm = norm},
  {project = {type = "Affine", dim = hidden, bias = false}},
  drop,
}
local feed = residual{
  width = hidden,
  {norm = norm},
  {up = {type = "Affine", dim = 4 * hidden}},
  {gelu = {type = "GELU"}},
  {down = {type = "Affine", dim = hidden}},
  drop,
}

return language_model{
  vocab = vars.vocab, dim = hidden, layers = vars.layers or 2,
  name = "block", cell = chain{width = hidden, {mix = mix}, {feed = feed}}, norm = norm,
  tied = vars.tied,
  embed = {init = {type = "normal", scale = vars.tied and 0.1 or 1}},  -- large, or the blocks drown it
  train = {optimizer = "adam", lr = 0.003, clip_norm = 1},
}
