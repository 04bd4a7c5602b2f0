-- The steps of handing jobs to a consumer. Follows affinity.lua, and one of the take_*.lua files runs them.

local stream = ARGV[1]
local consumer = ARGV[2]
local lease_ms = tonumber(ARGV[3])
local free_slots = tonumber(ARGV[4]) -- how many more jobs to take
local max_attempts = tonumber(ARGV[5]) -- 0 for no limit
local alone_from = tonumber(ARGV[6]) -- the attempt from which a job runs alone
local reclaim_expired = ARGV[7] == '1' -- if not, only released jobs are taken from other consumers

local MAX_BYTES = 4 * 1024 * 1024 -- a take ends with the job that brings it over this
local MAX_SCANNED = 256 -- of the jobs that one worker has given up
local MAX_DEAD_LETTERS = 1000
local MAX_MOVES = 3 -- how often a job may be handed over to a faster worker
local RETRY_AFTER_LEASES = 2 -- how long a job waits for the others before a worker that failed it tries again
local AFFINITY_WAIT_MS = 500 -- how long a job waits for its session's worker while another is idle

local taken = {}
local taken_bytes = 0
local overdue = {} -- rows of `held_by`: jobs that this consumer has failed, and that the others have not got to

-- Adds a dead letter, which holds the job's images for a retry, and deletes the oldest if there are too many.
local function dead_letter(job, reason, location)
  local entry = redis.call('XADD', run .. DEAD, '*', 'stream', stream, 'id', job.id or '',
    'reply', job.reply or '', 'route', job.route or '', 'body', job.body or '', 'message', reason)
  if location and location.image_bytes then
    set_images(DEAD, entry, redis.call('HGET', run .. 'images:' .. job.reply, job.id) or '')
  end
  if redis.call('XLEN', run .. DEAD) > MAX_DEAD_LETTERS then
    local oldest = redis.call('XRANGE', run .. DEAD, '-', '+', 'COUNT', 1)[1][1]
    redis.call('XDEL', run .. DEAD, oldest)
    set_images(DEAD, oldest, '')
  end
end

-- Returns the deliveries since the job last saved progress, this one included. Earlier ones do not count,
-- so that a long job may outlive any number of workers.
local function attempts_without_progress(entry, attempt)
  if attempt == 1 then return 1 end
  local saved_at = redis.call('HGET', run .. 'saved:' .. stream, entry .. ':at') or 1
  return attempt + 1 - saved_at
end

-- Adds a claimed entry to `taken`, unless it is malformed, cancelled or out of attempts.
-- `history` is what is known of an entry that was delivered before.
local function deliver(entry, job, attempt, history)
  free_slots = free_slots - 1
  if not (job.id and job.reply and job.body) then
    dead_letter(job, 'the entry lacks an id, a reply or a body')
    return delete_entry(stream, entry)
  end
  local location = live_location(job.reply, job.id, stream, entry)
  if not location then return delete_entry(stream, entry) end
  if max_attempts > 0 and attempts_without_progress(entry, attempt) > max_attempts then
    job.code = 'dead_lettered'
    job.message = max_attempts .. ' workers died or hung while they held this job at ' .. stream
    dead_letter(job, job.message, location)
    forward(job, location)
    count('failed:' .. stream)
    count(job.code)
    return delete_entry(stream, entry)
  end
  if stream == RESULTS_STREAM then
    -- A result that is held costs no budget, so a trainer may hold any amount between two checkpoints.
    refund(RESULTS, location, job.body)
    set_location(RESULTS, job.id, location)
  end
  set_preferred_worker(job, consumer)
  local body = history.body or job.body
  local progress = history.progress or ''
  local added_images = location.image_bytes and progress ~= '' and select(2, images_of(job.reply, job.id)) or nil
  taken[#taken + 1] = { entry, attempt, job.id, job.reply, job.route or '', body, job.code or '',
    job.message or '', progress, history.alone and 1 or 0, history.pinned and 1 or 0, added_images }
  taken_bytes = taken_bytes + #body + #progress
  if history.alone or taken_bytes >= MAX_BYTES then free_slots = 0 end
end

local function history_of(entry, alone)
  local moved = redis.call('HMGET', run .. 'moved:' .. stream, entry, entry .. ':moves')
  return {
    alone = alone,
    pinned = moved[1] or tonumber(moved[2] or 0) >= MAX_MOVES,
    body = redis.call('HGET', run .. 'saved:' .. stream, entry),
    progress = redis.call('GET', progress_key(stream, entry)),
  }
end

-- Claims and delivers a row of `held_by`. A job that must run alone is the only one that its take returns.
-- Returns whether it was claimed.
local function claim(pending)
  local entry = pending[1]
  local attempt = pending[4] + 1
  local alone = max_attempts > 0 and attempts_without_progress(entry, attempt) >= alone_from
  if alone and #taken > 0 then
    free_slots = 0
    return false
  end
  local claimed = redis.call('XCLAIM', run .. stream, GROUP, consumer, 0, entry)[1]
  if claimed then
    deliver(entry, to_map(claimed[2]), attempt, history_of(entry, alone))
  else
    delete_entry(stream, entry)
  end
  return true
end

-- True if this consumer should leave a job to the others. A job that it has just given up is theirs for two
-- heartbeats. One that it has failed is theirs until each of them has failed it too. A consumer that is set
-- aside cannot end a job, so it leaves such a job to any other.
local function leave_to_others(holder, entry, idle_ms)
  local failed = failed_by(stream, entry)
  local is_recent = idle_ms < two_heartbeats_ms(lease_ms)
  if not failed[consumer] then return is_recent and holder == FROM .. consumer end
  if is_recent then return true end
  local serving = serving_workers(stream)
  if not serving[consumer] then return next(serving) ~= nil end
  return not all_have_failed(serving, failed)
end

-- Keeps the last report of a consumer whose lease has expired, for `status`, and forgets the old ones.
local function remember_silent(holder)
  for _, old in ipairs(redis.call('ZRANGEBYSCORE', run .. 'silent', 0, now() - SILENT_MS)) do forget_silent(old) end
  local member = stream .. ' ' .. holder
  redis.call('ZADD', run .. 'silent', redis.call('ZSCORE', run .. 'leases:' .. stream, holder), member)
  redis.call('HSET', run .. 'info:silent', member, redis.call('HGET', run .. 'info:' .. stream, holder) or '{}')
end

-- Takes the jobs of a consumer whose lease has expired, and removes that consumer once it holds none.
-- A job that waits for a service is left until its next try is due.
local function reclaim_from(holder, is_pseudo)
  local held = held_by(stream, holder, is_pseudo and math.max(MAX_SCANNED, free_slots) or free_slots)
  for _, pending in ipairs(held) do
    local idle_ms = pending[3]
    local is_due = idle_ms >= tonumber(redis.call('HGET', run .. 'moved:' .. stream, pending[1] .. ':delay') or 0)
    if is_due and not leave_to_others(holder, pending[1], idle_ms) then
      if claim(pending) and not is_pseudo then count('reclaimed') end
      if free_slots == 0 then return end
    elseif is_due and idle_ms >= RETRY_AFTER_LEASES * lease_ms then
      overdue[#overdue + 1] = pending
    end
  end
  if #held_by(stream, holder, 1) == 0 then
    if not is_pseudo then remember_silent(holder) end
    remove_consumer(stream, holder)
  end
end

-- Takes the jobs that have waited `min_wait_ms` for another worker, which must be full, slow or draining.
local function take_reserved(holder, min_wait_ms)
  for _, pending in ipairs(held_by(stream, holder, free_slots)) do
    local idle_ms = pending[3] -- since it was reserved: its worker may not have seen it before
    if free_slots == 0 or idle_ms < min_wait_ms then return end
    claim(pending)
  end
end

local num_reserved = 0

-- Leaves a new job to its session's worker. A take that has read many such jobs ends, as it holds up Redis.
local function leave_to(worker, entry, job)
  reserve(stream, entry, worker)
  num_reserved = num_reserved + 1
  taken_bytes = taken_bytes + #(job.body or '')
  if num_reserved >= MAX_SCANNED or taken_bytes >= MAX_BYTES then free_slots = 0 end
end

-- Takes jobs that were never delivered. It reads them one by one, as their sizes are not known beforehand.
local function take_new()
  while free_slots > 0 do
    local read = redis.call('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', 1, 'STREAMS', run .. stream, '>')
    local item = read and read[1] and read[1][2][1]
    if not item then return end
    local job = to_map(item[2])
    local worker = preferred_worker(stream, job)
    if worker and worker ~= consumer then
      leave_to(worker, item[1], job)
    else
      deliver(item[1], job, 1, {})
    end
  end
end

-- Renews the consumer's lease, and returns the time.
local function begin_take()
  ignore_maxmemory()
  ensure_group(stream)
  local time = now()
  redis.call('ZADD', run .. 'leases:' .. stream, time + lease_ms, consumer)
  return time
end

-- Renews the consumer's lease and takes jobs: first those whose holder's lease has expired, then new ones,
-- and last those that wait for another worker. One that has waited for a whole lease goes before new ones.
local function take()
  local time = begin_take()
  local leases = run .. 'leases:' .. stream

  local reserved = {} -- the pseudo-consumers that hold jobs for other workers
  for _, holder in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, 0)) do
    if free_slots == 0 then break end
    if is_reserved_for_other(stream, holder, consumer) then
      reserved[#reserved + 1] = holder
      take_reserved(holder, lease_ms)
    else
      reclaim_from(holder, true)
    end
  end
  if leases_trusted(stream, time, lease_ms) and reclaim_expired then
    for _, holder in ipairs(redis.call('ZRANGEBYSCORE', leases, 1, time)) do
      if free_slots > 0 then reclaim_from(holder, false) end
    end
  end
  take_new()
  for _, holder in ipairs(reserved) do
    if free_slots > 0 then take_reserved(holder, AFFINITY_WAIT_MS) end
  end
end

-- Fills the slots that are still free with overdue jobs, as this consumer may have recovered. Then wakes the
-- next consumer if jobs may be left, and otherwise lets the consumers sleep.
-- Returns, for each job, the fields of `Delivery` in queue_consumer.py.
local function end_take()
  for _, pending in ipairs(overdue) do
    if free_slots > 0 then claim(pending) end
  end
  if free_slots == 0 then
    wake(stream)
  else
    redis.call('DEL', run .. 'bell:' .. stream)
  end
  return taken
end
