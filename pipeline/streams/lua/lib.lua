-- Stands at the head of every script. KEYS[1] is the run's key prefix, which holds its hash tag.
--
--   stage:NAME     stream  jobs that wait for a stage, or that one of its workers holds
--   backlog        stream  jobs for `results` that have not been let into the generate stage yet
--   reply:NAME     stream  outcomes: `results` for trainers, and one for each awaiting client
--   ledger:REPLY   hash    job id -> "cost stream entry", until the owner has the outcome
--   load:REPLY     hash    the jobs and bytes that count against that reply's budget
--   leases:STREAM  zset    consumer -> when its lease on all that it holds ends
--   info:STREAM    hash    consumer -> JSON for `status`
--   served         set     the streams that have a holder
--   inbox:NAME     stream  the steps of split sessions, or their answers
--   saved:STREAM   hash    entry -> the job as far as it got; entry:at -> the attempt that got there
--   bell:STREAM    list    at most one item; wakes one idle consumer
--   policy         stream  the latest version's announcement, under the id VERSION-0
--   promised       string  the version that a publisher is writing now
--   layout         string  the names and shapes of the generate workers' weights
--   paced          string  present if the trainers bound staleness
--   wants          hash    trainer -> how many groups may be under way for it
--   witness:NAME   string  the number of a producer's latest call
--   done           zset    the ids committed last
--   dead           stream  dead letters
--   counts         hash    totals for `status`
--
-- The invariant: an entry is live only while its owner's ledger points to it. So a job is in one place,
-- and deleting its ledger line, or letting the ledger expire, cancels it.

local run = KEYS[1]
local GROUP = 'rollstream'
local RESULTS = 'results'
local GENERATE, BACKLOG = 'stage:generate', 'backlog'
local RELEASED = 'released' -- holds jobs that were given back; its lease is always over

local function now()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
end

-- Over maxmemory, Redis lets a script run on once it has written. Scripts that drain call this first.
local function ignore_maxmemory()
  redis.call('DEL', run .. 'nothing')
end

local function fields(flat)
  local map = {}
  for i = 1, #flat, 2 do map[flat[i]] = flat[i + 1] end
  return map
end

local function count(name)
  redis.call('HINCRBY', run .. 'counts', name, 1)
end

local rung = {} -- streams whose reader or expiry this call has already seen to
local function ring(stream)
  if rung[stream] then return end
  rung[stream] = true
  local bell = run .. 'bell:' .. stream
  if redis.call('EXISTS', bell) == 0 then
    redis.call('RPUSH', bell, 1)
    redis.call('PEXPIRE', bell, 5000)
  end
end

local function locate(reply, id)
  local line = redis.call('HGET', run .. 'ledger:' .. reply, id)
  if not line then return nil end
  local cost, stream, entry = string.match(line, '^(%d+) (%S+) (%S+)$')
  return { cost = cost, stream = stream, entry = entry }
end

local function record(reply, id, place)
  redis.call('HSET', run .. 'ledger:' .. reply, id, place.cost .. ' ' .. place.stream .. ' ' .. place.entry)
end

-- The job's place, if this entry is the live one.
local function live(reply, id, stream, entry)
  local place = locate(reply, id)
  if place and place.stream == stream and place.entry == entry then return place end
end

local function append(stream, job, cost)
  local entry = redis.call('XADD', run .. stream, '*', 'id', job.id, 'reply', job.reply,
    'route', job.route or '', 'body', job.body, 'code', job.code or '', 'message', job.message or '')
  record(job.reply, job.id, { cost = cost, stream = stream, entry = entry })
  if job.reply ~= RESULTS and stream == 'reply:' .. job.reply then
    local left = rung[stream] and -1 or redis.call('PTTL', run .. 'ledger:' .. job.reply)
    if left >= 0 then redis.call('PEXPIRE', run .. stream, left + 1) end
    rung[stream] = true
  else
    ring(stream == BACKLOG and GENERATE or stream)
  end
end

-- Sends a job to the next stage of its route or, if it failed or has none left, to its owner.
local function forward(job, cost, new)
  local stage, rest = string.match(job.route or '', '^([%w_:-]+),?(.*)$')
  if stage and (job.code or '') == '' then
    job.route = rest
    local waits = new and stage == 'generate' and job.reply == RESULTS
    append(waits and BACKLOG or 'stage:' .. stage, job, cost)
  else
    append('reply:' .. job.reply, job, cost)
  end
end

local function remove(stream, entry)
  if string.sub(stream, 1, 6) == 'stage:' or stream == 'reply:' .. RESULTS then
    redis.pcall('XACK', run .. stream, GROUP, entry)
  end
  redis.call('XDEL', run .. stream, entry)
  if stream == GENERATE then redis.call('HDEL', run .. 'saved:' .. stream, entry, entry .. ':at') end
end

-- `attempts` is how many of its deliveries count against the job.
local function release(stream, entry, attempts)
  redis.call('XCLAIM', run .. stream, GROUP, RELEASED, 0, entry, 'RETRYCOUNT', attempts, 'JUSTID')
  redis.call('ZADD', run .. 'leases:' .. stream, 0, RELEASED)
  ring(stream)
end

local function refund(reply, place)
  if place.cost == '0' then return end
  local load = run .. 'load:' .. reply
  redis.call('HINCRBY', load, 'bytes', '-' .. place.cost)
  if redis.call('HINCRBY', load, 'jobs', -1) <= 0 then redis.call('DEL', load) end
  place.cost = '0'
end

-- A group starts at 0, so that jobs sent before the first worker, or after Redis lost its data, are read.
local function ensure_group(stream)
  local probe = redis.pcall('XPENDING', run .. stream, GROUP, '-', '+', 1)
  if type(probe) ~= 'table' or probe.err then
    redis.pcall('XGROUP', 'CREATE', run .. stream, GROUP, '0', 'MKSTREAM')
  end
end

local function held_by(stream, consumer, most)
  return redis.call('XPENDING', run .. stream, GROUP, '-', '+', most, consumer)
end

-- The fence: this consumer holds the entry, from this very delivery.
local function holds(stream, consumer, entry, attempt)
  local found = redis.pcall('XPENDING', run .. stream, GROUP, entry, entry, 1)
  local line = type(found) == 'table' and found[1]
  return line and line[2] == consumer and line[4] == tonumber(attempt)
end

local function enrol(stream, consumer, lease, info)
  redis.call('ZADD', run .. 'leases:' .. stream, now() + lease, consumer)
  redis.call('HSET', run .. 'info:' .. stream, consumer, info)
  redis.call('SADD', run .. 'served', stream)
end

local function dismiss(stream, consumer)
  redis.call('XGROUP', 'DELCONSUMER', run .. stream, GROUP, consumer)
  redis.call('ZREM', run .. 'leases:' .. stream, consumer)
  redis.call('HDEL', run .. 'info:' .. stream, consumer)
  redis.call('HDEL', run .. 'wants', consumer)
  if redis.call('EXISTS', run .. 'leases:' .. stream) == 0 then redis.call('SREM', run .. 'served', stream) end
end

local function keep_alive(reply, milliseconds)
  if reply == RESULTS then return end
  for _, kind in ipairs({ 'ledger:', 'load:', 'reply:' }) do
    redis.call('PEXPIRE', run .. kind .. reply, milliseconds)
  end
end

local function announced_version()
  local last = redis.call('XREVRANGE', run .. 'policy', '+', '-', 'COUNT', 1)[1]
  return last and tonumber(string.match(last[1], '^%d+')) or 0, last and last[2][2]
end

-- The version that the trainer has reached, even if its files are not complete yet.
local function current_version()
  return math.max((announced_version()), tonumber(redis.call('GET', run .. 'promised') or 0))
end

local function forget(reply, id)
  local place = locate(reply, id)
  if place then
    remove(place.stream, place.entry)
    refund(reply, place)
    redis.call('HDEL', run .. 'ledger:' .. reply, id)
  end
end

local function trim_done(remembered, milliseconds)
  redis.call('ZREMRANGEBYRANK', run .. 'done', 0, -remembered - 1)
  redis.call('PEXPIRE', run .. 'done', milliseconds)
end

-- Writes reach a replica or a file in order. So if a producer's last call is here, all its jobs once were,
-- and one that is gone now was committed, not lost.
local function intact(producer, last_call)
  return tonumber(redis.call('GET', run .. 'witness:' .. producer) or 0) >= tonumber(last_call)
end

local function witness(reply, producer, call)
  if reply == RESULTS and not intact(producer, call) then
    redis.call('SET', run .. 'witness:' .. producer, call, 'EX', 86400)
  end
end
