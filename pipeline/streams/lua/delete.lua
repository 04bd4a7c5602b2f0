-- Deletes jobs wherever they are: to cancel them, or because their owner has the outcomes. Follows commit.lua.

local reply = ARGV[1]
local max_done_ids = tonumber(ARGV[2]) -- how many committed ids to remember; 0 if this is not a commit
local done_ttl_ms = ARGV[3]
local FIRST_ID = 4

local is_commit = max_done_ids > 0
local time = now()

ignore_maxmemory()
for i = FIRST_ID, #ARGV do
  if is_commit then
    commit(ARGV[i], time)
  else
    delete_job(reply, ARGV[i])
    if reply == RESULTS then redis.call('HDEL', run .. 'prompts', ARGV[i]) end
  end
end

if is_commit then trim_done(max_done_ids, done_ttl_ms) end
if reply ~= RESULTS and redis.call('EXISTS', run .. 'ledger:' .. reply) == 0 then
  redis.call('DEL', run .. 'reply:' .. reply)
end
return 0
