-- Stores the report of the run's one publisher, which takes the place of one that has gone silent.
-- If another is at work, it stores nothing and returns that one. Follows publishers.lua.

local name = ARGV[1]
local ttl_ms = tonumber(ARGV[2]) -- 0 to leave
local silence_ms = tonumber(ARGV[3])
local its_first_version = tonumber(ARGV[4])
local info = ARGV[5]

ignore_maxmemory()
if ttl_ms == 0 then
  redis.call('ZREM', run .. 'publishers', name)
  redis.call('HDEL', run .. 'info:publishers', name)
  return {}
end

for _, other in ipairs(live_publishers()) do
  local reported_at = other[2] - ttl_ms
  if other[1] ~= name and now() < reported_at + silence_ms then return { other } end
end
redis.call('DEL', run .. 'publishers', run .. 'info:publishers')
redis.call('ZADD', run .. 'publishers', now() + ttl_ms, name)
redis.call('HSET', run .. 'info:publishers', name, info)
if its_first_version > first_version() then redis.call('SET', run .. 'first_version', ARGV[4]) end
return {}
