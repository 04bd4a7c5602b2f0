-- Forgets that a trainer committed these ids, so that their jobs can run again.

local trainer = ARGV[1]
local FIRST_ID = 2

ignore_maxmemory()
for i = FIRST_ID, #ARGV do
  local id = ARGV[i]
  if redis.call('ZREM', run .. 'commits:' .. trainer, id) == 1 then
    redis.call('ZREM', run .. 'done', id)
    redis.call('HDEL', run .. 'prompts:done', id)
  end
end
return 0
