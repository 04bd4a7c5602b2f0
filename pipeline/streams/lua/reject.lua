-- Sends a job that this worker failed, maybe by its own fault or by a service's, to the other workers.
-- Returns 1, and leaves the job with this worker, if it should fail for good. That is so if every worker has
-- failed it, or if `max_proven` proven workers have. In an outage it must also have waited long enough.

local stream = ARGV[1]
local consumer = ARGV[2]
local entry = ARGV[3]
local attempt = tonumber(ARGV[4])
local max_proven = tonumber(ARGV[5]) -- 0 for no limit
local is_proven = ARGV[6] == '1' -- this worker completed its last job
local is_set_aside = ARGV[7] == '1' -- this worker is known to be sick, so its verdict is never the last
local progressed = ARGV[8] == '1' -- this attempt did a part of the job
local patience_ms = tonumber(ARGV[9]) -- how long the job may wait for a service; nil if none is away

local MIN_DELAY_MS = 250
local MAX_DELAY_MS = 30000

local moved = run .. 'moved:' .. stream

ignore_maxmemory()
if not holds(stream, consumer, entry, attempt) then return 0 end

-- The workers that found the service away have not really tried the job.
if not patience_ms and redis.call('HDEL', moved, entry .. ':delay') == 1 then
  redis.call('HDEL', moved, entry, entry .. ':proven')
end

local failed = failed_by(stream, entry)
local is_first_failure = not failed[consumer]
if is_first_failure then
  failed[consumer] = true
  redis.call('HSET', moved, entry, (redis.call('HGET', moved, entry) or '') .. consumer .. '\n')
end
local is_last = not is_set_aside and all_have_failed(serving_workers(stream), failed)

if patience_ms then
  local waited = progressed and 0 or tonumber(redis.call('HGET', moved, entry .. ':waited') or 0)
  if is_last and waited >= patience_ms then return 1 end
  local delay = math.max(MIN_DELAY_MS, math.ceil(math.min(waited / 2, MAX_DELAY_MS, patience_ms - waited)))
  redis.call('HSET', moved, entry .. ':delay', delay, entry .. ':waited', waited + delay)
else
  -- A worker that got nowhere may be sick, so it looks a second time. A healthy one may join meanwhile.
  if is_last and (progressed or not is_first_failure) then return 1 end
  if is_first_failure and is_proven and redis.call('HINCRBY', moved, entry .. ':proven', 1) == max_proven then
    return 1
  end
end
release(stream, entry, attempt - 1, FROM .. consumer)
count('retried')
return 0
