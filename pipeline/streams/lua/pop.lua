-- Commits the newest result whose id has a prefix. Returns its id, body, code and message, or {}. Follows commit.lua.

local prefix = ARGV[1]
local max_done_ids = tonumber(ARGV[2]) -- how many committed ids to remember
local done_ttl_ms = ARGV[3]
local MAX_SCANNED = 100

ignore_maxmemory()
local before = '+'
for _ = 1, MAX_SCANNED do
  local item = redis.call('XREVRANGE', run .. RESULTS_STREAM, before, '-', 'COUNT', 1)[1]
  if not item then break end
  local entry = item[1]
  local job = to_map(item[2])
  local matches = job.id and string.sub(job.id, 1, #prefix) == prefix
  if matches and live_location(RESULTS, job.id, RESULTS_STREAM, entry) then
    commit(job.id, now())
    trim_done(max_done_ids, done_ttl_ms)
    return { job.id, job.body, job.code, job.message }
  end
  before = '(' .. entry
end
return {}
