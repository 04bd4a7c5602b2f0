-- Renews a consumer's lease. Its cost does not depend on how many workers there are.
-- Returns whether Redis knew the consumer, how many jobs it holds, and how many of its failures were refuted.

local stream = ARGV[1]
local consumer = ARGV[2]
local lease_ms = tonumber(ARGV[3])
local info = ARGV[4]
local registered = ARGV[5] == '1'

-- A ledger expires unseen. So each heartbeat checks a few clients, and frees the images of those that are gone.
local function free_orphaned_images()
  for _, reply in ipairs(redis.call('SRANDMEMBER', run .. 'image_clients', 4)) do
    if redis.call('EXISTS', run .. 'ledger:' .. reply) == 0 then
      for _, id in ipairs(redis.call('HKEYS', run .. 'images:' .. reply)) do set_images(reply, id, '') end
    end
  end
end

ignore_maxmemory()
ensure_group(stream)
free_orphaned_images()

local was_known = redis.call('HEXISTS', run .. 'info:' .. stream, consumer)
if registered and was_known == 0 and redis.call('HEXISTS', run .. 'roster', stream) == 0 then note_data_loss() end
if lost_data(stream, registered) then
  redis.call('SET', run .. 'recovering', 1, 'PX', math.ceil(two_heartbeats_ms(lease_ms)))
end
heartbeat(stream, consumer, lease_ms, info)
local held = count_held(stream, consumer)
return { was_known, held, tonumber(redis.call('HGET', run .. 'refuted:' .. stream, consumer) or 0) }
