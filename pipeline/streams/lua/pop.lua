-- Commits the newest result whose id has a prefix, and returns its id, body, code and message.
-- ARGV: the prefix, how many committed ids to remember, for how many ms.

local before = '+'
ignore_maxmemory()
for _ = 1, 100 do
  local item = redis.call('XREVRANGE', run .. 'reply:' .. RESULTS, before, '-', 'COUNT', 1)[1]
  if not item then break end
  local job = fields(item[2])
  if job.id and string.sub(job.id, 1, #ARGV[1]) == ARGV[1] and live(RESULTS, job.id, 'reply:' .. RESULTS, item[1]) then
    forget(RESULTS, job.id)
    redis.call('ZADD', run .. 'done', now(), job.id)
    trim_done(tonumber(ARGV[2]), ARGV[3])
    return { job.id, job.body, job.code, job.message }
  end
  before = '(' .. item[1]
end
return {}
