-- What a config can see. Only the names put into `env` are within its reach: no files, processes or Python.
local source, given, modules, max_instructions, give_up = ...

local HOOK_INTERVAL = 1000
local MAX_PRINTED_LINES = 1000
local notes = {vars_read = {}, undefined = {}, printed = {}}

local function current_line()
  for level = 2, 200 do
    local frame = debug.getinfo(level, "Sl")
    if not frame then break end
    if frame.source == "=config" then return frame.currentline end
  end
  return 0
end

-- Lua's own order of keys differs from run to run, and a config must give the same network every time.
local function before(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "number" then return a < b end
  return tostring(a) < tostring(b)
end

local function sorted_keys(t)
  local keys = {}
  for key in next, t do keys[#keys + 1] = key end
  table.sort(keys, before)
  return keys
end

local function sorted_next(t, previous)
  local least
  for key in next, t do
    if (previous == nil or before(previous, key)) and (least == nil or before(key, least)) then least = key end
  end
  if least == nil then return nil end
  return least, rawget(t, least)
end

local function sorted_pairs(t)
  if type(t) ~= "table" then error("bad argument #1 to 'pairs' (table expected, got " .. type(t) .. ")", 2) end
  local meta = debug.getmetatable(t)
  if meta and meta.__pairs then return meta.__pairs(t) end
  local keys, position = sorted_keys(t), 0
  return function()
    repeat position = position + 1 until keys[position] == nil or rawget(t, keys[position]) ~= nil
    if keys[position] ~= nil then return keys[position], rawget(t, keys[position]) end
  end
end

-- A table's fields, with those that it inherits through a metatable.
local function fields(t, depth)
  local meta, all = debug.getmetatable(t), {}
  if meta and meta.__index and not meta.__pairs then
    if type(meta.__index) ~= "table" or depth > 100 then
      error("the fields of a table whose __index is a function or a cycle cannot be listed: return plain tables", 0)
    end
    all = fields(meta.__index, depth + 1)
  end
  for key, value in sorted_pairs(t) do all[key] = value end
  return all
end

local vars = setmetatable({}, {
  __index = function(_, name)
    if type(name) == "string" then notes.vars_read[name] = true end
    return given[name]
  end,
  __pairs = function(self)
    local all = {}
    for name in next, given do all[name] = self[name] end
    for name, value in next, self do all[name] = value end
    return sorted_pairs(all)
  end,
})

local env = {vars = vars, next = sorted_next, pairs = sorted_pairs}
env._G = env
for name in ([[_VERSION assert error getmetatable ipairs math pcall rawequal rawget rawlen rawset select
               setmetatable string table tonumber tostring type utf8 xpcall]]):gmatch("%S+") do
  env[name] = _G[name]
end
string.dump = nil

local randomseed = math.randomseed
randomseed(0)
function math.randomseed(seed, extra) return randomseed(seed or 0, extra or 0) end

function env.print(...)
  local words = table.pack(...)
  for i = 1, words.n do words[i] = tostring(words[i]) end
  if #notes.printed < MAX_PRINTED_LINES then table.insert(notes.printed, table.concat(words, "  "):sub(1, 1000)) end
end

-- The shipped modules run under the config's limits, but with globals of their own, which the config cannot rebind.
local module_env, loaded = {}, {}
for name, value in next, env do module_env[name] = value end
module_env._G, module_env.vars = nil, nil

function module_env.require(name)
  loaded[name] = loaded[name] or assert(load(modules[name], "=" .. name, "t", module_env))()
  return loaded[name]
end

if next(modules) then
  function env.require(name)
    if type(name) ~= "string" then error("require cannot load a " .. type(name) .. " value.", 0) end
    if not modules[name] or name:find("^tnn%._") then error('require cannot load "' .. name:sub(1, 100) .. '".', 0) end
    return module_env.require(name)
  end
  -- `return helper{...}` would be a tail call, which forgets its line. Lua makes none where a variable is to be closed.
  source = "local _no_tail_calls <close> = nil; " .. source
end

setmetatable(env, {__index = function(_, name)
  if type(name) == "string" and not notes.undefined[name] then notes.undefined[name] = current_line() end
end})

local function with_line(problem)
  local text = tostring(problem)
  return text:find("^config:%d+:") and text or "config:" .. current_line() .. ": " .. text:gsub("^sandbox:%d+: ", "")
end

local function run()
  local chunk, problem = load(source, "=config", "t", env)
  if not chunk then return false, problem end
  local spent = 0
  debug.sethook(function()
    spent = spent + HOOK_INTERVAL
    if spent > max_instructions then give_up(current_line()) end  -- ends the process: pcall cannot catch that
  end, "", HOOK_INTERVAL)
  local ok, result = xpcall(chunk, with_line)
  debug.sethook()
  return ok, result
end

-- A table's fields in order, as one list: key, value, key, value, ...
local function entries(t)
  local all, flat = fields(t, 0), {}
  for i, key in ipairs(sorted_keys(all)) do flat[2 * i - 1], flat[2 * i] = key, all[key] end
  return flat
end

local function address(t) return string.format("%p", t) end

return run, entries, address, notes
