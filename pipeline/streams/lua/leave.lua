-- Releases a page of a consumer's jobs, with no attempt counted. If it holds none, it is removed.
-- Returns how many were released.

local stream = ARGV[1]
local consumer = ARGV[2]

ignore_maxmemory()
ensure_group(stream)
local held = held_by(stream, consumer, 1000)
for _, pending in ipairs(held) do release(stream, pending[1], pending[4] - 1, RELEASED) end
if #held == 0 then remove_consumer(stream, consumer) end
forget_silent(stream .. ' ' .. consumer)
return #held
