-- Renews the lease of a producer for `results`. Only `status` reads it, to tell a dead one from an idle one.

local producer = ARGV[1]
local lease_ms = tonumber(ARGV[2]) -- 0 to leave
local MAX_PRODUCERS = 1000

local producers = run .. 'producers'

ignore_maxmemory()
if lease_ms == 0 then
  redis.call('ZREM', producers, producer)
  redis.call('DEL', run .. 'witness:' .. producer)
else
  if redis.call('ZADD', producers, now() + lease_ms, producer) == 1 then
    redis.call('ZREMRANGEBYRANK', producers, 0, -MAX_PRODUCERS - 1)
  end
  redis.call('EXPIRE', producers, WITNESS_SECONDS)
  redis.call('EXPIRE', run .. 'witness:' .. producer, WITNESS_SECONDS) -- or an idle day would look like a loss
end
return 0
