-- Commits jobs for `results`. The run remembers the latest ids, each with the digest of its prompt.

local function commit(id, time)
  local prompt = redis.call('HGET', run .. 'prompts', id)
  if prompt then
    redis.call('HDEL', run .. 'prompts', id)
    redis.call('HSET', run .. 'prompts:done', id, prompt)
  end
  delete_job(RESULTS, id)
  redis.call('ZADD', run .. 'done', time, id)
end

-- Keeps only the `max_ids` most recently committed ids, for `ttl_ms`.
local function trim_done(max_ids, ttl_ms)
  for _, id in ipairs(redis.call('ZRANGE', run .. 'done', 0, -max_ids - 1)) do
    redis.call('ZREM', run .. 'done', id)
    redis.call('HDEL', run .. 'prompts:done', id)
  end
  redis.call('PEXPIRE', run .. 'done', ttl_ms)
  redis.call('PEXPIRE', run .. 'prompts:done', ttl_ms)
end
