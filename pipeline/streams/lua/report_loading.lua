-- Notes that a worker has begun to load, so that `status` does not miss one. A worker that joins clears it.
-- The first time stays, or a worker that is killed at each start would seem to load for ever.

local key = run .. 'loading:' .. ARGV[1]
local ttl_seconds = tonumber(ARGV[2]) -- 0 if the load has failed

ignore_maxmemory()
if ttl_seconds == 0 then redis.call('DEL', key) else redis.call('SET', key, now(), 'EX', ttl_seconds, 'NX') end
return 0
