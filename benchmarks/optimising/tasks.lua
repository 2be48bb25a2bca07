-- Small jobs that between them use the compiler, the collector and the standard library.
local checksum = 0
local function run(task, size) checksum = (checksum * 31 + task(size)) % 1000000007 end

local function word()
  local letters = {}
  for i = 1, math.random(3, 8) do letters[i] = string.char(math.random(97, 122)) end
  return table.concat(letters)
end

local function sorting(size)
  local rows = {}
  for i = 1, size // 2 do rows[i] = {key = math.random(1000), name = word()} end
  table.sort(rows, function(a, b) return a.key < b.key or a.key == b.key and a.name < b.name end)
  return rows[1].key + #rows[#rows].name
end

local function strings(size)
  local parts, counts, total = {}, {}, 0
  for i = 1, size // 2 do parts[#parts + 1] = string.format("%s=%d;", word(), i) end
  local text = table.concat(parts, " "):gsub("[aeiou]", string.upper)
  for name, number in text:gmatch("(%a+)=(%d+)") do
    counts[name:sub(1, 2)] = (counts[name:sub(1, 2)] or 0) + tonumber(number)
  end
  for name, count in pairs(counts) do total = total + count + name:byte() end
  return total
end

local function trees(size)
  local function insert(node, key)
    if not node then return {key = key} end
    local side = key < node.key and "left" or "right"
    node[side] = insert(node[side], key)
    return node
  end
  local function height(node)
    return node and 1 + math.max(height(node.left), height(node.right)) or 0
  end
  local root
  for _ = 1, size do root = insert(root, math.random(10000)) end
  return height(root)
end

local Vector = {}
Vector.__index = Vector
local function vector(x, y) return setmetatable({x = x, y = y}, Vector) end
function Vector.__add(a, b) return vector(a.x + b.x, a.y + b.y) end
function Vector:length() return math.sqrt(self.x ^ 2 + self.y ^ 2) end

local function objects(size)
  local position, total = vector(0, 0), 0
  for _ = 1, size * 2 do
    position = position + vector(math.random() - 0.5, math.random() - 0.5)
    total = total + select(2, pcall(position.length, position))
  end
  return math.floor(total)
end

local function coroutines(size)
  local total = 0
  for text in coroutine.wrap(function()
    for i = 1, size * 2 do coroutine.yield(i .. ":" .. size) end
  end) do total = total + #text end
  return total
end

local function compiling(size)
  local lines = {"local t, x = {}, 1"}
  for i = 1, size // 3 do
    lines[#lines + 1] = ("if x %% %d == 0 then t.%s_ = x else for i = 1, 2 do x = x + i end end")
      :format(i % 7 + 2, word())
  end
  return load(table.concat(lines, "\n") .. " return x")()
end

local function numbers(size)
  local composite, total = {}, 0
  for i = 2, size * 12 do
    if not composite[i] then
      total = total ~ i << 3
      for multiple = i * i, size * 12, i do composite[multiple] = true end
    end
  end
  return total
end
