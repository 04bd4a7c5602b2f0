-- Registers a worker, unless it conflicts with a live peer. So of two that conflict, the earlier one stays.
-- Two workers of a stage conflict if both report one of the given fields, with different values. Two of any
-- stages conflict if their releases differ.
-- Returns nil, or the peer's name, its info and the field.

local stream = ARGV[1]
local consumer = ARGV[2]
local lease_ms = ARGV[3]
local info = ARGV[4]
local FIRST_FIELD = 5

ignore_maxmemory()
redis.call('DEL', run .. 'loading:' .. stream) -- even if it is refused

local ours = cjson.decode(info)
for _, served in ipairs(redis.call('SMEMBERS', run .. 'served')) do
  local peer = redis.call('ZREVRANGEBYSCORE', run .. 'leases:' .. served, '+inf', now() + 1, 'LIMIT', 0, 1)[1]
  local peer_info = peer and served ~= RESULTS_STREAM and redis.call('HGET', run .. 'info:' .. served, peer)
  if peer_info and cjson.decode(peer_info).release ~= ours.release then return { peer, peer_info, 'release' } end
end
for _, peer in ipairs(redis.call('ZRANGEBYSCORE', run .. 'leases:' .. stream, now() + 1, '+inf')) do
  local peer_info = redis.call('HGET', run .. 'info:' .. stream, peer) or '{}'
  local theirs = cjson.decode(peer_info)
  for i = FIRST_FIELD, #ARGV do
    local field = ARGV[i]
    local both_report = type(ours[field]) == 'string' and type(theirs[field]) == 'string'
    if both_report and ours[field] ~= theirs[field] then return { peer, peer_info, field } end
  end
end

heartbeat(stream, consumer, lease_ms, info)
return false
