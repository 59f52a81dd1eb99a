-- Checks on what a config hands to a module. The sandbox adds the config's line to each message.
local arguments = {}

function arguments.show(value)
  if type(value) == "string" then return '"' .. value:sub(1, 100) .. '"' end
  if type(value) == "table" or type(value) == "function" then return "a " .. type(value) end
  return tostring(value)
end

function arguments.expect(holds, what, wanted, value)
  if not holds then error(what .. " must be " .. wanted .. ", not " .. arguments.show(value) .. ".", 0) end
end

function arguments.expect_layer(what, value)
  local is_table = type(value) == "table"
  arguments.expect(is_table, what, 'a layer, such as {type = "GRU", dim = 128}', value)
  arguments.expect(type(value.type) == "string", "the type of " .. what, 'a name, such as "GRU"', value.type)
end

-- A misspelt option would otherwise change nothing, in silence.
function arguments.expect_options(module, given, names, takes_a_list)
  arguments.expect(type(given) == "table", "the argument of " .. module, "one table of options", given)
  local known = {}
  for _, name in ipairs(names) do known[name] = true end
  for key in pairs(given) do
    if not (known[key] or takes_a_list and math.type(key) == "integer") then
      local problem = " has no option " .. (type(key) == "number" and "without a name" or arguments.show(key))
      local list = takes_a_list and ', and layers in order, each as {name = {type = ...}}.' or "."
      error(module .. problem .. ". It takes " .. table.concat(names, ", ") .. list, 0)
    end
  end
end

return arguments
