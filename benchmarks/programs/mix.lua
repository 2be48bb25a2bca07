-- Trees, strings, sorting and arithmetic, one phase after another.
local scale = tonumber(arg[1])
local function tree(depth)
  if depth == 0 then return {} end
  return {tree(depth - 1), tree(depth - 1)}
end
local function count(node) return node[1] and 1 + count(node[1]) + count(node[2]) or 1 end
local total = 0
for _ = 1, 100 * scale do total = total + count(tree(14)) end
for _ = 1, 20 * scale do
  local words = {}
  for i = 1, 20000 do words[i] = string.format("%x-%d", i * 2654435761 % 4294967296, i) end
  table.sort(words)
  for word in table.concat(words, " "):gmatch("%a+") do total = total + #word end
end
for _ = 1, 20 * scale do
  local composite = {}
  for i = 2, 500000 do
    if not composite[i] then
      total = total + 1
      for j = i * i, 500000, i do composite[j] = true end
    end
  end
end
local function fib(n) return n < 2 and n or fib(n - 1) + fib(n - 2) end
for _ = 1, 16 * scale do total = total + fib(29) end
print(total)
