-- An LSTM language model. Change it with, for example: --set hidden=256 --set dropout=0.2 --set tied=true
local hidden = vars.hidden or 128
local depth = vars.layers or 2
local dropout = vars.dropout or 0   -- after the embedding and after each LSTM
local tied = vars.tied or false     -- the output layer shares the embedding's weights
assert(math.tointeger(depth) and depth >= 1, "layers must be a whole number of at least 1")
assert(type(tied) == "boolean", "tied must be true or false")

local layers = {
  -- A large embedding learns sooner, but one that also serves as the output weights must start small.
  embed = {type = "Embedding", vocab = vars.vocab, dim = hidden, init = {type = "normal", scale = tied and 0.1 or 1}},
  out = {type = "Affine", dim = vars.vocab, params = tied and {weight = "embed.weight"} or nil},
  ce = {type = "SoftmaxCE"},
}
local connections = {
  {"<input>.tokens", "embed.ids"},
  {"out.y", "ce.logits"},
  {"<input>.targets", "ce.label"},
  {"ce.loss", "<output>.loss"},
  {"out.y", "<output>.logits"},
}

local function connect(from, to)
  if dropout ~= 0 then
    local name = "drop_" .. from
    layers[name] = {type = "Dropout", rate = dropout}
    table.insert(connections, {from, name})
    from = name
  end
  table.insert(connections, {from, to})
end

local below = "embed"
for level = 1, math.tointeger(depth) do
  local name = "lstm" .. level
  layers[name] = {type = "LSTM", dim = hidden}  -- h_prev and c_prev are left unwired, so they loop back
  connect(below, name)
  below = name
end
connect(below, "out")

return {
  inputs = {tokens = "index", targets = "index"},
  layers = layers,
  connections = connections,
  train = {optimizer = "adam", lr = 0.003},
}
