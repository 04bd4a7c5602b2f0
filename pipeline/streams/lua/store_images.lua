-- Stores images' files. One that no job holds yet expires, in case its sender dies before it sends the job.

local is_urgent = ARGV[1] == '1' -- a running job or a waiting call needs them, even if Redis is full
local FIRST_IMAGE = 2 -- then hash and file for each image
local UNHELD_TTL_SECONDS = 600

if is_urgent then ignore_maxmemory() end
for i = FIRST_IMAGE, #ARGV, 2 do
  local hash = ARGV[i]
  local is_new = redis.call('SET', run .. 'image:' .. hash, ARGV[i + 1], 'NX')
  if is_new and redis.call('HEXISTS', run .. 'image_holders', hash) == 0 then
    redis.call('EXPIRE', run .. 'image:' .. hash, UNHELD_TTL_SECONDS)
  end
  redis.call('SREM', run .. 'lost_images', hash)
end
return 0
