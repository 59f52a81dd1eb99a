-- A language model of Mamba blocks (Gu and Dao 2023). Change it with, for example: --set hidden=256 --set layers=4
local language_model, residual = require("tnn.language_model"), require("tnn.residual")
local hidden, dropout = vars.hidden or 128, vars.dropout or 0
local norm = {type = "RMSNorm", eps = 1e-5}

local block = residual{
  width = hidden,
  {norm = norm},
  {mamba = {type = "Mamba", state = vars.state or 16}},
  dropout ~= 0 and {drop = {type = "Dropout", rate = dropout}},
}

return language_model{
  vocab = vars.vocab, dim = hidden, layers = vars.layers or 2,
  name = "block", cell = block, norm = norm,
  tied = vars.tied,
  train = {optimizer = "adam", lr = 0.003, clip_norm = 1},
}
