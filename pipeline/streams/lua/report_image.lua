-- Asks the producers for an image whose file is missing or damaged.
-- Returns 0 if no job holds it: then nobody will send it.

local hash = ARGV[1]
local is_damaged = ARGV[2] == '1'
local REQUEST_TTL_SECONDS = 10

ignore_maxmemory()
if is_damaged then redis.call('DEL', run .. 'image:' .. hash) end
if redis.call('HEXISTS', run .. 'image_holders', hash) == 0 then return 0 end
if redis.call('EXISTS', run .. 'image:' .. hash) == 0 then
  redis.call('SADD', run .. 'lost_images', hash)
  redis.call('EXPIRE', run .. 'lost_images', REQUEST_TTL_SECONDS)
end
return 1
