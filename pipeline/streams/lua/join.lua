-- Enrols a worker, unless a live one differs from it in a fact that both state. So the earlier one stays.
-- ARGV: stream, consumer, lease in ms, info; then the names of those facts.
-- Returns nothing, or the other worker's name, its info and the fact.

local stream, consumer, mine = ARGV[1], ARGV[2], cjson.decode(ARGV[4])

for _, peer in ipairs(redis.call('ZRANGEBYSCORE', run .. 'leases:' .. stream, now() + 1, '+inf')) do
  local info = redis.call('HGET', run .. 'info:' .. stream, peer) or '{}'
  local theirs = cjson.decode(info)
  for i = 5, #ARGV do
    local fact = ARGV[i]
    if type(mine[fact]) == 'string' and type(theirs[fact]) == 'string' and mine[fact] ~= theirs[fact] then
      return { peer, info, fact }
    end
  end
end

ignore_maxmemory()
enrol(stream, consumer, ARGV[3], ARGV[4])
return false
