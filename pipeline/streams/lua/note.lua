-- Tells the generate stage that something about the policy has changed.
-- ARGV, if any: a key of the run, its value, and its lifetime in ms.

ignore_maxmemory()
if ARGV[1] then redis.call('SET', run .. ARGV[1], ARGV[2], 'PX', ARGV[3]) end
ring(GENERATE)
return 0
