-- Appends to jobs' saved progress, and sends what it appended to the clients that stream them. So a client
-- never sees a token that the job's next worker will not have. Only a job's holder can save.
-- Returns the length of each job's saved progress, from which its next save goes on. It is -1 if the job is
-- not held, and -2 if its progress would outgrow a Redis string.

local stream = ARGV[1]
local consumer = ARGV[2]
local FIRST_JOB = 3 -- then entry, attempt, offset, records and the channel or '' for each job
local CHANNEL_TTL_MS = 60000

-- Returns the length afterwards. The offset makes it safe to send twice.
local function append_progress(entry, attempt, offset, records, channel)
  local key = progress_key(stream, entry)
  local length = redis.call('STRLEN', key)
  if length ~= offset then return length end
  if type(redis.pcall('APPEND', key, records)) ~= 'number' then return -2 end
  redis.call('HSET', run .. 'saved:' .. stream, entry .. ':at', attempt)
  if channel ~= '' then
    redis.call('XADD', run .. 'inbox:' .. channel, '*', 'body', records)
    redis.call('PEXPIRE', run .. 'inbox:' .. channel, CHANNEL_TTL_MS)
  end
  return length + #records
end

ignore_maxmemory() -- an episode or a stream cannot go on until its progress is saved
local lengths = {}
for i = FIRST_JOB, #ARGV, 5 do
  local entry = ARGV[i]
  local attempt = ARGV[i + 1]
  local length = -1
  if holds(stream, consumer, entry, attempt) then
    length = append_progress(entry, attempt, tonumber(ARGV[i + 2]), ARGV[i + 3], ARGV[i + 4])
  end
  lengths[#lengths + 1] = length
end
return lengths
